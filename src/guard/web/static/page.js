// Keeps the page up to date with its address. The server renders it; the address is all its state.
"use strict";

const POLL_MS = 500;
const RETRY_MS = 2000;
const TIMEOUT_MS = 20000;
const CHARTS_TIMEOUT_MS = 300000; // the first reading of a long history takes a while

/** Fetches one address again and again while the tab is visible, and shows each new answer. */
class Poller {
  constructor({ address, show, timeoutMs }) {
    Object.assign(this, { address, show, timeoutMs });
  }

  async restart() {
    clearTimeout(this.timer);
    this.request?.abort();
    if (document.hidden) return;
    const request = (this.request = new AbortController());
    const timeout = setTimeout(() => request.abort(), this.timeoutMs);
    const [began, address] = [performance.now(), this.address()];
    let problem = null;
    try {
      if (address) await this.fetch(address, request.signal);
    } catch (error) {
      problem = error;
    }
    clearTimeout(timeout);
    if (request !== this.request) return;
    this.problem = problem;
    showConnection();
    // Slow answers are asked for less often, so that the page never takes much of a core.
    const restMs = Math.min(Math.max(POLL_MS, 5 * (performance.now() - began)), RETRY_MS);
    this.timer = setTimeout(() => this.restart(), problem ? RETRY_MS : restMs);
  }

  async fetch(address, signal) {
    const response = await fetch(address, { signal });
    const text = await response.text();
    if (!response.ok && ![404, 422].includes(response.status)) throw response;
    if (address + text === this.shown && !this.isBehind) return;
    [this.shown, this.isBehind] = [address + text, false];
    this.show(text, response);
  }
}

/** Make `old` like `fresh`, keeping its nodes, and with them the focus, selection and scrolling. */
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-kept") || isBeingRead(old)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  if (old.type === "checkbox") old.checked = fresh.checked;

  const byId = new Map(
    [...old.children].filter((child) => child.id).map((child) => [child.id, child]),
  );
  const withoutId = [...old.childNodes].filter((child) => !child.id);
  const wanted = [...fresh.childNodes].map((child) => {
    const match = child.id ? byId.get(child.id) : withoutId.shift();
    if (match?.nodeName !== child.nodeName) return child;
    morph(match, child);
    return match;
  });
  setChildren(old, wanted);
}

/** A log stands still while it is scrolled back, or some of it is selected. */
function isBeingRead(node) {
  if (!node.classList.contains("log")) return false;
  const selection = getSelection();
  const isRead =
    node.scrollTop < -1 || (!selection.isCollapsed && node.contains(selection.anchorNode));
  if (isRead) pagePoller.isBehind = true;
  return isRead;
}

/** As `replaceChildren`, but it leaves alone those that are in their places. */
function setChildren(parent, wanted) {
  const staying = new Set(wanted);
  for (const child of [...parent.childNodes]) if (!staying.has(child)) child.remove();
  wanted.forEach((child, place) => {
    if (parent.childNodes[place] !== child)
      parent.insertBefore(child, parent.childNodes[place] ?? null);
  });
}

const charts = new Map(); // by title and unit
let chartsData = [];
let shownQuery = location.search;
let lastHeard = new Date();

function showPage(text) {
  const fresh = new DOMParser().parseFromString(text, "text/html");
  const hadCharts = document.getElementById("charts");
  document.title = fresh.title;
  morph(document.querySelector("main"), fresh.querySelector("main"));
  if (shownQuery !== location.search) document.getElementById("query")?.reset();
  shownQuery = location.search;
  if (document.getElementById("charts") !== hadCharts) redrawCharts();
}

function showCharts(text, response) {
  if (response.ok) chartsData = JSON.parse(text);
  drawCharts();
}

function drawCharts() {
  const place = document.getElementById("charts");
  if (!place) return;
  const query = new URLSearchParams(location.search);
  const found = chartsData.map((data) => {
    const key = `${data.unit} ${data.title}`;
    if (!charts.has(key)) charts.set(key, new Chart(data.title, zoom));
    return [charts.get(key), data];
  });
  setChildren(
    place,
    found.map(([chart]) => chart.figure),
  );
  for (const [chart, data] of found) {
    const ends = query.get(data.axis)?.split(",").map(Number);
    const isRange = ends?.length === 2 && ends[0] < ends[1] && Number.isFinite(ends[1] - ends[0]);
    const [isLog, isSmooth] = [query.has("log"), query.has("smooth")];
    chart.show(data, { range: isRange ? ends : null, isLog, isSmooth });
  }
}

function showConnection() {
  const problem = pagePoller.problem ?? chartsPoller.problem;
  if (!problem) lastHeard = new Date();
  const since = `This is as of ${lastHeard.toLocaleTimeString()}.`;
  const cause = problem?.status ? "guard serve met an error" : "No connection";
  const trouble =
    problem?.status === 403
      ? `The token has changed. ${since} Open the new address.`
      : `${cause}. ${since} Trying again…`;
  const [status, text] = [document.getElementById("connection"), problem ? trouble : "● live"];
  document.body.classList.toggle("offline", Boolean(problem));
  if (status.textContent !== text) status.textContent = text;
}

const pagePoller = new Poller({
  address: () => location.href,
  show: showPage,
  timeoutMs: TIMEOUT_MS,
});
const chartsPoller = new Poller({
  address: () =>
    document.getElementById("charts") &&
    `${location.pathname.replace(/\/$/, "")}/charts${location.search}`,
  show: showCharts,
  timeoutMs: CHARTS_TIMEOUT_MS,
});

function refresh() {
  pagePoller.restart();
  chartsPoller.restart();
}

function redrawCharts() {
  chartsPoller.isBehind = true;
  chartsPoller.restart();
}

function go(query) {
  const filled = [...query].filter(([, value]) => value.trim());
  history.pushState(null, "", `?${new URLSearchParams(filled)}`);
  drawCharts(); // at once, with the points that it has
  refresh();
}

function zoom(axis, ends) {
  const query = new URLSearchParams(location.search);
  query.set(axis, ends ? ends.map((end) => Number(end.toFixed(3))).join(",") : "");
  go(query);
}

function pick(box) {
  const query = new URLSearchParams(location.search);
  const table = box.closest("table");
  const picks = new Set(query.has("pick") ? query.getAll("pick") : JSON.parse(table.dataset.picks));
  for (const one of "all" in box.dataset ? table.querySelectorAll("tbody input") : [box]) {
    picks[box.checked ? "add" : "delete"](one.value);
  }
  picks.delete(table.dataset.none);
  query.delete("pick");
  for (const key of picks.size ? picks : [table.dataset.none]) query.append("pick", key);
  go(query);
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  const opensElsewhere = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
  if (link?.pathname === location.pathname && !link.hash && !opensElsewhere) {
    event.preventDefault();
    go(new URLSearchParams(link.search));
  }
});
document.addEventListener("submit", (event) => {
  event.preventDefault();
  go(new FormData(event.target));
});
document.addEventListener("change", ({ target }) => {
  if (target.type === "checkbox") pick(target);
  else if (target.name === "sweep") target.form.requestSubmit();
});
document.addEventListener("visibilitychange", refresh);
addEventListener("popstate", refresh);
addEventListener("online", refresh);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
refresh();
