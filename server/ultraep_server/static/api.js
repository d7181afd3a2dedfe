// Talks to the server. `EventSource` cannot send a header, and the key must stay out of addresses, so this uses `fetch`.

export const serverUrl = new URL("..", import.meta.url);
const KEY_ITEM = `ultraep-key ${serverUrl.pathname}`;
const RETRY_MS = 1000;
const SILENCE_MS = 10000; // the server sends a status event every few seconds

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY_ITEM, key);

export function get(route, signal) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY_ITEM)}` } : {};
  return fetch(new URL(`v1/ultraep/${route}`, serverUrl), { headers, signal, cache: "no-store" });
}

/** Follows the event stream until `stop` aborts, and reconnects whenever it ends or falls silent. */
export async function follow(query, stop, { onEvent, onLost, onRefused }) {
  while (!stop.aborted) {
    const silence = new AbortController();
    let timer, status;
    const heard = () => {
      clearTimeout(timer);
      timer = setTimeout(() => silence.abort(), SILENCE_MS);
    };
    try {
      heard();
      const response = await get(`events?${new URLSearchParams(query)}`, AbortSignal.any([stop, silence.signal]));
      status = response.status;
      if (!response.ok && onRefused(response.status)) return;
      for await (const [name, data] of response.ok ? events(response.body) : []) {
        if (stop.aborted) return;
        heard();
        onEvent(name, data);
      }
    } catch {
      // The server is down, or the connection broke. Both mean: try again.
    } finally {
      clearTimeout(timer);
    }
    if (stop.aborted) return;
    onLost(status);
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

async function* events(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const blocks = (unfinished + chunk.value).split("\n\n");
    unfinished = blocks.pop();
    for (const block of blocks) {
      const [, name, data] = block.match(/^event: (\w+)\ndata: (.*)$/s);
      yield [name, JSON.parse(data)];
    }
  }
}
