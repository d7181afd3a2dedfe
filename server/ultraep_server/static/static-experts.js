// The cards about the static experts: their rearrangements, and the small batches that only they serve.
// These cards appear even on a server that has had no prefill batch.

import { byId, fillTable, setText } from "./dom.js";
import { count, countWithNoun, dateAndTime, ratio, ratioChain, timeOfDay } from "./format.js";
import { showNotice } from "./verdict.js";

const POLICY_TEXTS = {
  ultraep: "UltraEP moves experts between ranks whenever the gain is worth the transfer. It needs no placement file and no restart.",
  vllm: "vLLM's EPLB moves experts between ranks, by its own policy and at its own interval.",
  none: "Experts never move between ranks.",
};

/** Where the server is on its way to the next rearrangement, and why it has made none if that is so. */
function rearrangementNotice(stats) {
  const { stage, steps_until_check: numSteps, checks } = stats.rebalance;
  const notice = (title, text) => ({ tone: "note", title, text });
  if (stage === "checking") return notice("Rearrangement running.", "The server is looking for a better layout.");
  if (stage === "moving") return notice("Rearrangement running.", "Experts are moving between ranks while requests go on.");

  const when = numSteps > 0 ? `in ${countWithNoun(numSteps, "step")}` : "with the next step";
  const next = stage === "waiting" ? ` The next check is due ${when}.` : "";
  const latest = stats.rearrangements.at(-1);
  if (latest) {
    const moved = `${countWithNoun(latest.moved, "expert")} in ${countWithNoun(latest.layers, "layer")}`;
    return notice("Rearrangement finished.", `It began on ${dateAndTime(latest.time)}, and moved ${moved}.${next}`);
  }
  if (stage === "off") return notice("No rearrangement.", whyNoneIsDue(stats));
  if (checks) return notice("No rearrangement needed.", `${countWithNoun(checks, "check")} found no move that would pay.${next}`);
  return notice("Rearrangement due.", `The server is recording the load, and checks ${when} whether moving experts pays.`);
}

function whyNoneIsDue({ mover, mode, given }) {
  if (mover === "vllm") return "vLLM's EPLB moves experts at its own interval, and has moved none so far.";
  if (given.placement) return "The placement file fixes the layout.";
  if (given.rehome === false) return "The layout is fixed, because rehome is off.";
  if (mode === "observe") return "Experts do not move in mode observe.";
  if (mover === "none") return "The layout is fixed. If experts cannot move, the log says why at start.";
  return "No check is scheduled.";
}

export function showRearrangements(stats) {
  const { mover, rearranged, moved, rearrangements, moves } = stats;
  showNotice("rebalance", rearrangementNotice(stats));
  setText({
    rearranged: rearranged ? `${count(rearranged)} since start, ${countWithNoun(moved, "expert")} moved` : "",
    mover: POLICY_TEXTS[mover],
  });
  const rows = rearrangements.toReversed().map((rearrangement) => [
    dateAndTime(rearrangement.time),
    count(rearrangement.layers),
    count(rearrangement.moved),
    ratioChain(rearrangement.imbalance_before, rearrangement.imbalance_after),
  ]);
  fillTable("rearrangements", rows, "None yet.");

  byId("moves-card").hidden = !moves.length;
  setText({ "moves-note": moves.length < moved ? `${count(moves.length)} of ${count(moved)}` : "" });
  const moveCells = (move) => [timeOfDay(move.time), move.layer, move.expert, `rank ${move.from_rank} → ${move.to_rank}`];
  fillTable("moves", moves.map(moveCells), "");
}

export function showSmallBatches({ small, small_latest: latest, skipped_small: numBatches, min_tokens: minTokens }) {
  byId("small-figures").hidden = !small.load;
  setText({
    "small-count": `${count(numBatches)} since start`,
    "small-before": ratio(small.imbalance_before),
    "small-after": ratio(small.imbalance_after),
    "small-latest": `Over the last few dozen batches: ${ratioChain(latest.imbalance_before, latest.imbalance_after)}.`,
    "small-note":
      `Batches under ${countWithNoun(minTokens, "token")} use only the static experts, with no replicas. ` +
      (small.load ? "This is the imbalance of their total load." : "Their imbalance appears after a few dozen batches."),
  });
}
