// What is typed outlasts a reload, by the same rule as on a live page.
const draftKey = `melee draft ${location.pathname}${location.search}`;
// Only what the visitor changed is kept. An untouched menu or slider differs from its markup too, and must follow it.
const touched = new WeakSet();
addEventListener("input", event => touched.add(event.target), true);
// After Back the browser fills the form in again, with no event.
const isRefilled = performance.getEntriesByType("navigation")[0]?.type == "back_forward";
function saveDraft() {
  const isDraft = field => (isRefilled || touched.has(controlOf(field))) && differs(field);
  const fields = [...document.querySelectorAll("textarea, option, input")]
    .filter(field => !/^(password|file|hidden)$/.test(field.type));
  const edited = fields.filter(isDraft), focused = fields.find(field => field == document.activeElement);
  const kinds = [...edited, ...focused ? [focused] : []].map(kindOf), places = placesIn(document.body, kinds);
  const edits = edited.map(field => [places.get(field), field[stateOf(field)]]);
  sessionStorage.setItem(draftKey, JSON.stringify({kinds, edits, focus: places.get(focused)}));
}
function restoreDraft() {
  const {kinds = [], edits = [], focus} = JSON.parse(sessionStorage.getItem(draftKey)) ?? {};
  const find = finderIn(document.body, kinds);
  sessionStorage.removeItem(draftKey);
  for (const [place, state] of edits) {
    const field = find(place);
    if (!field) continue;
    field[stateOf(field)] = state;
    touched.add(controlOf(field));
  }
  find(focus)?.focus();
}

// Reloading a page that answered a form would post the form again. A notice can go back to the form instead.
const mayReload = facts.isGet || facts.isNotice;
let isLeaving = false;
addEventListener("pageshow", () => isLeaving = false);
function reload() {
  if (isLeaving) return;
  isLeaving = true;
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
  if (mayReload && others.some(isSaved)) return reload();
  for (const link of sheets) {
    const url = new URL(link.href);
    url.searchParams.set("_melee", Date.now());  // a new address, so that the browser fetches it again
    link.href = url;
  }
}

async function ask(path) {
  const reply = !document.hidden && !isLeaving && await fetch(path).catch(() => {});
  return reply?.ok && await reply.json().catch(() => {});
}

let [code, clock, files] = facts.edition.split(".");
async function look() {
  const news = await ask("/_melee/version");
  if (!news) return;
  const [newCode, newClock, newFiles] = news.edition.split(".");
  const followsClock = document.querySelector("[data-live]") || !facts.isGet;  // a live page does that by itself
  if (mayReload && (newCode != code || (newClock != clock && !followsClock))) return reload();
  // After a restart the versions of the files are counted anew, so any file may have been saved.
  const saved = newCode != code ? ["*"] : Object.keys(news.files).filter(path => news.files[path] > files);
  [code, files] = [newCode, newFiles];
  if (saved.length) followFiles(saved);
}
setInterval(look, 250);
if (facts.isGet && !facts.isNotice) addEventListener("DOMContentLoaded", restoreDraft);
