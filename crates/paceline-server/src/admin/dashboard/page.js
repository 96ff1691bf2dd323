// Everything from the API goes into the page as text nodes, never as markup.

/** @typedef {Node | string | number | null | undefined | false} Child */
/** @typedef {Record<string, any>} Json */

const SERIES = { admitted: "admitted", refused: "refused", paced: "paced", throttled: "throttled upstream", wouldRefuse: "would refuse" };
const STATES = ["waiting", "sending", "sent", "failed", "expired", "cancelled", "unknown"];
const CHART_SECONDS = 180;
/** @type {string[]} */
let keyNames = [];

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
const searchBox = /** @type {HTMLInputElement} */ (document.querySelector("#search input"));
/** @param {number} value */
const number = (value) => value.toLocaleString("en");

/** @param {number} seconds */
function duration(seconds) {
  if (seconds < 60) return `${Math.round(seconds)}s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)}m ${Math.floor(seconds % 60)}s`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)}h ${Math.floor((seconds % 3600) / 60)}m` : `${Math.round(seconds / 86400)} days`;
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {Child[]} children */
function element(tag, attributes, ...children) {
  const isSvg = ["svg", "g", "line", "text", "polyline", "polygon"].includes(tag);
  const made = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  for (const child of children) if (child || child === 0) made.append(child instanceof Node ? child : String(child));
  return made;
}

/** Replaces a part of the page, unless someone is selecting or pressing in it, and keeps the keyboard's place.
 * @param {string} id @param {Node[]} children */
function fill(id, ...children) {
  const [part, selection, focused] = [byId(id), getSelection(), document.activeElement];
  if (id !== "found" && (part.matches(":active") || (!selection?.isCollapsed && part.contains(selection?.anchorNode ?? null)))) return;
  if (children.length === part.childNodes.length && children.every((child, index) => child.isEqualNode(part.childNodes[index]))) return;
  const name = part.contains(focused) && focused?.getAttribute("data-name");
  part.replaceChildren(...children);
  if (name) [...part.querySelectorAll("button")].find((button) => button.dataset.name === name)?.focus();
}

/** @param {string} method @param {string} path @param {Json} [body] @returns {Promise<Json>} */
async function api(method, path, body) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`api/${path}`, { method, body: body && JSON.stringify(body), headers: token ? { authorization: `Bearer ${token}` } : {} });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.detail), { status: response.status });
  return answer;
}

/** @param {string} text */
function notify(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

/** @param {string} label @param {string} name @param {() => unknown} act */
function button(label, name, act, kind = "") {
  const made = element("button", { type: "button", class: kind, "data-name": `${label}/${name}` }, label);
  made.addEventListener("click", async () => {
    try {
      notify("");
      await act();
      await refresh();
    } catch (error) {
      notify(/** @type {Error} */ (error).message);
    }
  });
  return made;
}

/** @param {string} value */
const link = (value) => value && button(value.length > 26 ? `${value.slice(0, 14)}…` : value, value, () => search(value), "link");
/** @param {Json} keys */
const whose = (keys) => (Object.keys(keys).length ? Object.values(keys).map(link) : ["everyone"]);

/** @param {string[]} headings @param {(Child | Child[])[][]} rows @param {string} empty */
function table(headings, rows, empty) {
  if (!rows.length) return element("p", { class: "empty" }, empty);
  /** @param {(Child | Child[])[]} cells */
  const row = (cells) => element("tr", {}, ...cells.map((cell, index) => element("td", { "data-label": headings[index] }, ...[cell].flat())));
  const head = element("tr", {}, ...headings.map((heading) => element("th", { scope: "col" }, heading)));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, ...rows.map(row)));
}

/** @param {number} percent */
function gauge(percent) {
  const level = element("span", {});
  level.style.width = `${percent}%`;
  return element("span", { class: `gauge ${percent >= 100 ? "bad" : percent >= 80 ? "warn" : ""}` }, element("span", { class: "bar" }, level), `${percent}%`);
}

/** @param {string} label @param {number} value */
function figure(label, value, colour = "") {
  const shown = element("dd", {}, number(value));
  shown.style.color = colour && `var(--${colour})`;
  return element("div", {}, element("dt", {}, label), shown);
}

/** @param {Json[]} history @param {string[]} names */
function chart(history, names) {
  const [width, height, left] = [byId("chart").clientWidth, 170, 44];
  const peak = Math.max(4, ...history.flatMap((sample) => names.map((name) => sample[name])));
  const step = 10 ** Math.floor(Math.log10(peak));
  const top = Math.ceil(peak / step) * step;
  /** @param {number} index */
  const x = (index) => width - ((history.length - 1 - index) * (width - left)) / (CHART_SECONDS - 1);
  /** @param {number} value */
  const y = (value) => height - (value / top) * (height - 6);
  const grid = [0, top / 2, top].flatMap((value) => [
    element("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
    element("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, number(value)),
  ]);
  const lines = names.filter((name) => history.some((sample) => sample[name])).map((name) => {
    const points = history.map((sample, index) => `${x(index)},${y(sample[name])}`).join(" ");
    const line = element("g", {}, element("polygon", { points: `${x(0)},${height} ${points} ${width},${height}` }), element("polyline", { points }));
    line.style.color = `var(--${name})`;
    return line;
  });
  return element("svg", { role: "img", "aria-label": `Requests a second, on a scale up to ${top}` }, ...grid, ...lines);
}

/** @param {Json[]} pauses */
const pauseTable = (pauses) =>
  table(["Quota", "For", "Resumes in"], pauses.map((pause) => [pause.quota, whose(pause.keys), element("span", { class: "warn" }, duration(pause.seconds))]), "Nothing is paused.");

/** @param {Json} message */
function actions({ id, status }) {
  /** @param {string} label @param {string} verb @param {Json} [body] */
  const action = (label, verb, body, question = "") =>
    button(label, id, async () => {
      if (question && !confirm(question)) return;
      await api("POST", `queue/messages/${id}/${verb}`, body);
      if (!byId("found").hidden) await search(searchBox.value);
    });
  if (status === "unknown") {
    const retry = action("Retry", "retry", undefined, "It may have arrived already. Send it again all the same?");
    return [action("It was sent", "resolve", { status: "sent" }), action("It failed", "resolve", { status: "failed" }), retry];
  }
  const canRetry = ["failed", "expired"].includes(status);
  return [canRetry && action("Retry", "retry"), (canRetry || status === "waiting") && action("Cancel", "cancel")];
}

/** @param {Json[]} messages @param {string} empty */
function messageTable(messages, empty) {
  const rows = messages.map((message) => [
    [link(message.id), element("small", {}, new Date(message.createTime).toLocaleString())],
    [element("span", { class: { unknown: "warn", failed: "bad" }[String(message.status)] ?? "" }, message.status), element("small", {}, message.note ?? message.providerId)],
    link(message.sender),
    message.externalId,
    actions(message),
  ]);
  return table(["Message", "State", "Sender", "externalId", ""], rows, empty);
}

/** @param {Json} usage */
function usageOf({ key, value, plan, counters, pauses }) {
  const rows = counters.flatMap((/** @type {Json} */ counter) =>
    counter.limits.map((/** @type {Json} */ limit) => [
      [counter.quota, element("small", {}, limit.limit)],
      whose(counter.keys),
      gauge(Math.floor(100 - (100 * limit.remaining) / limit.size)),
      number(limit.remaining),
      duration(limit.reset),
    ]),
  );
  const title = element("h3", {}, `${key} ${value} `, element("small", {}, plan ? `on the plan ${plan.name}, from the ${plan.source}` : "on the base limits"));
  return [title, table(["Quota", "For", "Used", "Left", "Whole in"], rows, "Nothing is used just now."), ...(pauses.length ? [pauseTable(pauses)] : [])];
}

/** @param {string} text */
async function search(text) {
  searchBox.value = text = text.trim();
  byId("found").hidden = !text;
  if (!text) return;
  const wanted = encodeURIComponent(text);
  /** @param {string} path */
  const maybe = (path) => api("GET", path).catch((error) => (error.status < 500 ? undefined : Promise.reject(error)));
  const [usages, lists, one] = await Promise.all([
    Promise.all(keyNames.map((key) => maybe(`usage/${key}/${wanted}`))),
    Promise.all(["externalId", "sender", "account"].map((field) => maybe(`queue/messages?limit=10&${field}=${wanted}`))),
    maybe(`queue/messages/${wanted}`),
  ]);
  const known = usages.flatMap((usage) => (usage && (usage.plan || usage.counters.length || usage.pauses.length) ? usageOf(usage) : []));
  const messages = [...(one ? [one] : []), ...lists.flatMap((list) => list?.messages ?? [])];
  const title = element("h2", {}, "Search ", button("Close", "search", () => search("")));
  fill("found", title, ...known, messageTable(messages, known.length ? "No messages." : "No usage and no messages. A counter that is whole again is not kept."));
  byId("found").focus();
}

/** @param {Json} sender */
function senderRow({ account, sender, route, backlog, secondsToDrain, heldBy }) {
  const isPaused = heldBy?.state === "paused";
  const state = heldBy ? element("span", { class: isPaused ? "warn" : "bad" }, [heldBy.state, heldBy.reason].filter(Boolean).join(": ")) : "draining";
  const toggle = button(isPaused ? "Resume" : "Pause", `${account}/${sender}`, () => api("POST", `queue/${isPaused ? "resume" : "pause"}`, { account, sender }));
  return [[link(sender), element("small", {}, route)], link(account), number(backlog), duration(secondsToDrain), state, toggle];
}

async function refresh() {
  const [now, ...troubled] = await Promise.all(["overview", "queue/messages?limit=8&state=unknown", "queue/messages?limit=8&state=failed"].map((path) => api("GET", path)));
  keyNames = now.keys;
  [byId("login").hidden, byId("main").hidden] = [true, false];
  Object.assign(byId("status"), { textContent: now.shadow ? "shadow mode: nothing is refused" : now.role, className: now.shadow ? "pill warn" : "pill" });

  const series = Object.entries(SERIES).filter(([name], index) => index < 3 || now.total[name]);
  const figures = series.map(([name, label]) => figure(label, now.history.at(-1)?.[name] ?? 0, name));
  fill("figures", ...figures, figure("waiting for a turn", now.waiting), figure("in flight", now.inFlight));
  fill("chart", chart(now.history, series.map(([name]) => name)));
  const quiet = `No traffic yet. Send requests to ${now.url}, and they will show here within a second.`;
  Object.assign(byId("quiet"), { textContent: quiet, hidden: Object.values(now.total).some(Boolean) });

  const tightest = now.tightest.map((/** @type {Json} */ tight) => [
    [tight.quota, element("small", {}, tight.limit)],
    whose(tight.keys),
    [gauge(tight.used), tight.secondsAgo > 2 && element("small", {}, `${duration(tight.secondsAgo)} ago`)],
    [number(tight.refusals), tight.refusals > 0 && (tight.shadow || now.shadow) && element("small", {}, "only in shadow")],
  ]);
  fill("tightest", table(["Quota", "For", "Used", "Refused"], tightest, "Nobody has used half of an enforced limit."));
  fill("pauses", pauseTable(now.pauses));
  fill("counts", ...STATES.map((state) => figure(state, now.queue[state], now.queue[state] && { failed: "refused", unknown: "throttled" }[state])));
  fill("senders", table(["Sender", "Account", "Backlog", "Time to drain", "State", ""], now.senders.map(senderRow), "No message is waiting."));
  fill("attention", messageTable(troubled.flatMap((page) => page.messages), "None. Every message has an answer."));
}

/** @param {Error & {status?: number}} error */
function disconnected(error) {
  const needsToken = error.status === 401;
  Object.assign(byId("status"), { textContent: needsToken ? "needs the token" : "not answering", className: "pill bad" });
  if (needsToken && byId("login").hidden) {
    [byId("login").hidden, byId("main").hidden] = [false, true];
    byId("token").focus();
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", /** @type {HTMLInputElement} */ (byId("token")).value.trim());
  refresh().then(() => notify(""), () => notify("That is not the admin token."));
});
byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  search(searchBox.value).catch((error) => notify(error.message));
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape") search("");
  if (event.key === "/" && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    searchBox.focus();
  }
});

for (;;) {
  if (!document.hidden) await refresh().catch(disconnected);
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
