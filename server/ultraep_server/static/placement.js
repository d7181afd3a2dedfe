// Says when other homes would pay, and offers the file that gives them. A server that moves its own needs none.

import { get } from "./api.js";
import { byId, download, setText } from "./dom.js";
import { counted, ratio } from "./format.js";

const FEWEST_BATCHES = 8;
const ASK_EVERY_MS = 30000;

let askedAt = -Infinity;
let timer;
let advice = null;

/** Call whenever the figures change. It asks the server seldom, but always once after the last change. */
export function watchPlacement(stats) {
  if (stats.mover !== "none" || (stats.window === "total" && stats.batches < FEWEST_BATCHES)) return show(null);
  timer ??= setTimeout(ask, askedAt + ASK_EVERY_MS - performance.now());
}

async function ask() {
  [askedAt, timer] = [performance.now(), undefined];
  const response = await get("placement").catch(() => null);
  show(response?.ok ? await response.json() : null);
}

function show(latest) {
  advice = latest;
  byId("placement").hidden = !advice?.pays || advice.mover !== "none";
  if (byId("placement").hidden) return;
  setText({
    "placement-text":
      `Over the last ${counted(advice.batches, "batch", "batches")}, imbalance after balancing would fall from ` +
      `${ratio(advice.modelled_imbalance_present)} to ${ratio(advice.modelled_imbalance_proposed)} (modelled).`,
  });
}

byId("placement-download").addEventListener("click", () => {
  download(new Blob([JSON.stringify(advice.placement)]), "placement.json");
});
