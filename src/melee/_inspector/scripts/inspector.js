// From a press until its answer replaces the page, the button shows that it is working, and no form can be sent.
let isLeaving = false;
function setLeaving(leaving, button) {
  isLeaving = leaving;
  document.documentElement.toggleAttribute("data-working", leaving);
  document.getElementById("working").hidden = !leaving;
  document.querySelector("[aria-busy]")?.removeAttribute("aria-busy");
  button?.setAttribute("aria-busy", "true");
}

// The wait also ends if the browser comes back to this page, or is told to stop loading the next one.
addEventListener("pageshow", event => event.persisted && setLeaving(false));
window.navigation?.addEventListener("navigate", event => {
  if (isLeaving && !event.destination.sameDocument) event.signal.onabort = () => setLeaving(false);
});

// A form that only looks adds its fields to its action's query, which the browser would drop. Hidden fields could not
// carry that query, since the browser would change the line ends in an id.
function look(form, button) {
  const url = new URL(form.action);
  for (const [name, value] of new FormData(form, button)) url.searchParams.set(name, value);
  if (url.search != location.search) return location.assign(url);
  location.hash = url.hash;
  location.reload();  // going to the address on show would only scroll, and a query would not be run again
}

document.addEventListener("submit", event => {
  const form = event.target, question = form.dataset.confirm;
  if (isLeaving || (question && !confirm(question))) return event.preventDefault();
  setLeaving(true, event.submitter);
  if (form.getAttribute("method") == "post") return;
  event.preventDefault();
  look(form, event.submitter);
});

// A step's address that was typed has no run. With one, the page stays on that step after a restart.
const canonical = document.querySelector("link[rel=canonical]");
if (canonical) history.replaceState(null, "", canonical.href + location.hash);

// The page is fetched anew twice a second, or more seldom if that is slow. A query is not run again.
async function follow() {
  const started = Date.now(), url = new URL(location);
  url.searchParams.delete("sql");
  if (!document.hidden && !isLeaving) {
    const reply = await fetch(url, {signal: AbortSignal.timeout(10000)}).catch(() => {});
    const html = await reply?.text().catch(() => {}), isCurrent = html?.includes('id="offline"');
    if (isCurrent && !isLeaving) show(html);
    document.documentElement.toggleAttribute("data-stale", !isCurrent && !isLeaving);
    document.getElementById("offline").hidden = isCurrent || isLeaving;
  }
  setTimeout(follow, Math.min(5000, Math.max(500, 4 * (Date.now() - started))));
}
setTimeout(follow, 500);
