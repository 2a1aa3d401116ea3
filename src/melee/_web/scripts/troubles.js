// Shows a developer the work that fails in the background, which no request would report.
const troubleUrl = `/_melee/trouble?${new URLSearchParams({object: facts.suspended?.name ?? ""})}`;
const hiddenKey = "melee hidden troubles";
let shownTroubles = "[]";

function button(label, onclick) {
  const style = "margin-left: 1em; padding: .2em .8em; border: 1px solid; border-radius: .3em; background: none";
  return Object.assign(styled("button", `${style}; cursor: pointer`, label), {onclick});
}

// The button stays disabled until the page shows what came of it.
async function resume(pressed, name) {
  Object.assign(pressed, {disabled: true, textContent: "Resuming…"});
  const reply = await fetch("/_melee/trouble", {method: "POST", body: JSON.stringify(name)}).catch(() => {});
  if (reply?.ok) return mayReload ? reload() : (shownTroubles = "", lookForTrouble());
  Object.assign(pressed, {disabled: false, textContent: "Resume"});
  alert(await reply?.text() ?? "The server does not answer.");
}

function troubleBox({title, cause, url, resumes}) {
  const heading = styled("b", "font-weight: bold", title), box = styled("div", "margin-bottom: .6em", heading);
  if (url) box.append(" ", Object.assign(styled("a", "white-space: nowrap", "Inspect"), {href: url}));
  if (resumes) box.append(button("Resume", event => resume(event.target, resumes)));
  if (cause) box.append(styled("pre", "margin: .3em 0 0; white-space: pre-wrap", cause));
  return box;
}

function showTroubles(all) {
  const hidden = JSON.parse(sessionStorage.getItem(hiddenKey)) ?? [];
  const mark = trouble => trouble.title + trouble.cause;
  const isSaid = trouble => facts.isNotice && document.body.innerText.includes(trouble.title);
  const troubles = all.filter(trouble => !hidden.includes(mark(trouble)) && !isSaid(trouble));
  sessionStorage.setItem(hiddenKey, JSON.stringify(all.map(mark).filter(each => hidden.includes(each))));
  if (JSON.stringify(troubles) == shownTroubles) return;
  shownTroubles = JSON.stringify(troubles);
  const hide = button("Hide", () => {
    sessionStorage.setItem(hiddenKey, JSON.stringify(all.map(mark)));
    showTroubles(all);
  });
  hide.style.float = "right";
  showNote("melee-troubles", "status", troubles.length ? [hide, ...troubles.map(troubleBox)] : []);
}

async function lookForTrouble() {
  const news = await ask(troubleUrl);
  if (!news) return;
  if (facts.suspended && news.since != facts.suspended.since) return reload();
  showTroubles(news.troubles);
}

async function watchForTrouble() {
  await lookForTrouble();
  setTimeout(watchForTrouble, 1000);
}
addEventListener("DOMContentLoaded", watchForTrouble);
if (facts.suspended) document.getElementById("resume").onclick = event => resume(event.target, facts.suspended.name);
