// The key figures at the top of the page, and the settings at the bottom.

import { byId, element, setText } from "./dom.js";
import { bytes, count, countWithNoun, duration, percent, ratio, ratioChain, saving, savingInterval } from "./format.js";
import { hasLayoutStage, lastStageField, lastStageName, modelledShares } from "./stages.js";

const MODE_TEXTS = { ultraep: "balancing", observe: "only observing", none: "off" };
const POLICY_TEXTS = { ultraep: "rearranged by UltraEP", vllm: "rearranged by vLLM's EPLB", none: "fixed" };

export function showSetup(stats) {
  document.title = `UltraEP · ${stats.model}`;
  byId("model").title = stats.model;
  setText({ model: stats.model, mode: `Mode ${stats.mode}: ${MODE_TEXTS[stats.mode]}` });
  const originChip = (name, defaultOrigin) =>
    element("span", { className: "chip" }, stats.overridden.includes(name) ? "set by you" : defaultOrigin);
  const settings = [
    ["Mode", `${stats.mode}, ${stats.control ? "can be switched while serving" : "fixed at start"}`],
    ["Ranks", `${stats.ranks} on ${stats.device}, ${countWithNoun(stats.domains, "peer-memory domain")}`],
    ["Experts", `${stats.experts}, top-${stats.top_k}, ${bytes(stats.expert_bytes)} each`],
    ["Expert layout", describeLayout(stats)],
    ...stats.expert_kernels.map((choice) => ["Expert kernel", describeKernel(choice), originChip("expert_kernel", "automatic")]),
    ["Replica slots per rank", count(stats.slots), originChip("slots", "automatic")],
    ["Copying one expert takes as long as", countWithNoun(stats.copy_cost, "token-expert pair"), originChip("copy_cost", "measured")],
    ["Smallest prefill batch", countWithNoun(stats.min_tokens, "token"), originChip("min_tokens", "automatic")],
    ["Prefetch", stats.prefetch ? "on" : "off", originChip("prefetch", "default")],
  ];
  byId("settings").replaceChildren(
    ...settings.map(([name, ...value]) => element("div", {}, element("dt", {}, name), element("dd", {}, ...value))),
  );
}

function describeLayout(stats) {
  const parts = [POLICY_TEXTS[stats.mover]];
  if (stats.first_layout === "history") parts.push("from the saved load history");
  if (stats.given.placement) parts.push(`from the placement file ${stats.given.placement}`);
  if (stats.redundant) parts.push(countWithNoun(stats.redundant, "redundant expert"));
  return parts.join(", ");
}

function describeKernel({ vllm, without_replicas: usual, with_replicas: withReplicas }) {
  if (usual !== vllm) return `${usual}, in place of ${vllm}`;
  if (withReplicas === null) return `${vllm}, balanced by the layout alone`;
  return withReplicas === vllm ? vllm : `${vllm}, and ${withReplicas} with replicas`;
}

const capitalized = (text) => text[0].toUpperCase() + text.slice(1);

export function showMeasured(stats) {
  const { measured } = stats;
  const { saved_share: saved, layout_saved_share: layout, per_batch_saved_share: perBatch, rank_speed: speeds } = measured;
  const parts = [];
  if (layout !== null && hasLayoutStage(stats)) parts.push(`Layout: ${saving(layout)} (derived from timed load).`);
  if (perBatch !== null && measured.balanced_time_share) {
    parts.push(`Per-batch balancing: ${saving(perBatch)} (${countWithNoun(measured.trials, "trial")}).`);
  }
  const lowestSpeed = speeds && Math.min(...speeds);
  setText({
    measured: saved === null ? "Not known" : capitalized(saving(saved)),
    "measured-interval":
      saved === null ? "" : `95% interval: ${savingInterval(measured.saved_share_low, measured.saved_share_high)}.`,
    "measured-parts": parts.join(" "),
    "step-time": measured.steps ? `A step takes ${duration(measured.step_seconds)} on average.` : "",
    "time-imbalance": measured.time_imbalance === null ? "Not known" : ratio(measured.time_imbalance),
    "rank-speed": speeds ? describeSlowestRank(speeds.indexOf(lowestSpeed), percent(lowestSpeed, 1, 0)) : "",
  });
}

function describeSlowestRank(rank, speed) {
  return speed === "100%" ? "All ranks are equally fast." : `Rank ${rank} is the slowest, at ${speed} of the fastest one's speed.`;
}

export function showPrefillFigures(stats) {
  const isObserving = stats.mode === "observe";
  const shares = modelledShares(stats);
  const numLayerBatches = stats.by_plan + stats.by_table;
  const plannedShare = percent(stats.by_plan, numLayerBatches, 0);
  const tableShare = percent(stats.by_table, numLayerBatches, 0);
  setText({
    "imbalance-before": ratio(stats.imbalance_before),
    "imbalance-layout": ratio(stats.imbalance_layout),
    "imbalance-after": ratio(stats[`imbalance_${lastStageField(stats)}`]),
    "imbalance-note": describeImbalance(stats),
    "saved-label": `Prefill's expert time${isObserving ? " if balanced" : ""} (modelled)`,
    saved: capitalized(saving(shares.total)),
    "saved-parts": `Layout: ${saving(shares.layout)}. Per-batch balancing: ${saving(shares.perBatch)}.`,
    "saved-note": `Of ${duration(stats.modelled_expert_seconds)}, counting plans and copies, but not attention or decoding.`,
    "copied-label": isObserving ? "Weights copied if balanced" : "Expert weights copied",
    copied: bytes(isObserving ? stats.planned_bytes : stats.streamed_bytes),
    "copied-note": describeCopies(stats),
    batches: count(stats.batches),
    routes: `${plannedShare} of layers were planned, ${tableShare} used the lookup table.`,
    "no-replicas": stats.by_plan ? `${percent(stats.left_alone, stats.by_plan, 0)} of plans needed no replica.` : "",
  });
  for (const label of document.querySelectorAll(".after-name")) label.textContent = lastStageName(stats);
}

function describeCopies({ mode, copies, planned_copies: plannedCopies, prefetched_copies: prefetchedCopies }) {
  const intoSlots = (numCopies) => `${countWithNoun(numCopies, "copy", "copies")} into replica slots`;
  if (mode !== "observe") return `${intoSlots(copies)}, ${percent(prefetchedCopies, copies, 0)} of them prefetched.`;
  return `${intoSlots(plannedCopies)}. ${copies ? `${count(copies)} really made, before the mode was switched.` : "None was actually made."}`;
}

function describeImbalance(stats) {
  if (stats.domains <= 1) return "Busiest rank's load ÷ mean load. 1.0 is perfect.";
  const isObserving = stats.mode === "observe";
  const lastBetween = isObserving ? stats.imbalance_between_domains_planned : stats.imbalance_between_domains;
  const between = ratioChain(stats.imbalance_between_domains_before, lastBetween);
  const within = ratioChain(stats.imbalance_within_before, stats[`imbalance_within_${lastStageField(stats)}`]);
  return `${between} between domains, ${within} within them.`;
}
