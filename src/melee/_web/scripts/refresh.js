// What is typed outlasts a reload. A field is known by its form, its row and its place among those that are just alike.
const draftKey = `melee draft ${location.pathname}`;
function fields() {
  const all = document.querySelectorAll("textarea, option, input:not([type=password], [type=file], [type=hidden])");
  const alike = Map.groupBy(all, field => {
    const control = controlOf(field), hidden = control.form?.querySelectorAll("[type=hidden]") ?? [];
    const ids = [...hidden].filter(each => !/^(request|version)|token/.test(each.name)).map(each => each.value);
    const choice = stateOf(field) == "value" ? "" : field.value, row = field.closest("li, tr")?.textContent;
    return [control.form?.getAttribute("action"), control.name, control.type, choice, row, ...ids].join();
  });
  return [...alike].flatMap(([key, group]) => group.map((field, at) => [`${key} ${at}/${group.length}`, field]));
}
const stateOf = field =>
  field.nodeName == "OPTION" ? "selected" : /checkbox|radio/.test(field.type) ? "checked" : "value";
const defaults = {selected: "defaultSelected", checked: "defaultChecked", value: "defaultValue"};
// Only what the visitor changed is kept. An untouched menu or slider differs from its markup too, and must follow it.
const touched = new WeakSet(), controlOf = field => field.closest("select") ?? field;
addEventListener("input", event => touched.add(event.target), true);
// After Back the browser fills the form in again, with no event.
const isRefilled = performance.getEntriesByType("navigation")[0]?.type == "back_forward";
function saveDraft() {
  const differs = field => field[stateOf(field)] != field[defaults[stateOf(field)]];
  const isEdited = field => (isRefilled || touched.has(controlOf(field))) && differs(field);
  const edits = fields().filter(([, field]) => isEdited(field)).map(([key, field]) => [key, field[stateOf(field)]]);
  const focus = fields().find(([, field]) => field == document.activeElement)?.[0];
  sessionStorage.setItem(draftKey, JSON.stringify({edits, focus}));
}
function restoreDraft() {
  const {edits, focus} = JSON.parse(sessionStorage.getItem(draftKey)) ?? {edits: []}, byKey = new Map(fields());
  sessionStorage.removeItem(draftKey);
  for (const [key, state] of edits.filter(([key]) => byKey.has(key))) {
    const field = byKey.get(key);
    field[stateOf(field)] = state;
    touched.add(controlOf(field));
  }
  byKey.get(focus)?.focus();
}
function reload() {
  clearInterval(timer);
  if (!facts.isGet) return document.getElementById("back").click();
  if (!facts.isNotice) addEventListener("pagehide", saveDraft);
  location.reload();
}

// A file of public/ matters only if this page uses it, and a style sheet is swapped in place.
function followFiles(paths) {
  // decodeURIComponent would throw at a bare %.
  const decode = path => new URLSearchParams(`p=${path.replace(/[+&]/g, encodeURIComponent)}`).get("p");
  const pathOf = url => decode(new URL(url, location).pathname).replace(/\/$/, "/index.html");
  const isSaved = url => paths.includes(pathOf(url)) || paths.includes("*");
  const sheets = [...document.querySelectorAll("link[rel=stylesheet]")].filter(link => isSaved(link.href));
  const loaded = performance.getEntriesByType("resource").filter(each => !/fetch|xml/.test(each.initiatorType));
  const others = [location.href, ...loaded.map(each => each.name)]
    .filter(url => !sheets.some(link => pathOf(link.href) == pathOf(url)));
  if (others.some(isSaved)) return reload();
  for (const link of sheets) {
    const url = new URL(link.href);
    url.searchParams.set("_melee", Date.now());  // a new address, so that the browser fetches it again
    link.href = url;
  }
}

let [code, clock, files] = facts.edition.split(".");
async function look() {
  const reply = !document.hidden && await fetch("/_melee/version").catch(() => {});
  const news = reply?.ok && await reply.json().catch(() => {});
  if (!news) return;
  const [newCode, newClock, newFiles] = news.edition.split(".");
  const followsClock = document.querySelector("[data-live]") || !facts.isGet;  // a live page does that by itself
  if (newCode != code || (newClock != clock && !followsClock)) return reload();
  const saved = Object.keys(news.files).filter(path => news.files[path] > files);
  files = newFiles;
  if (saved.length) followFiles(saved);
}
const timer = setInterval(look, 250);
if (!facts.isNotice) addEventListener("DOMContentLoaded", restoreDraft);
