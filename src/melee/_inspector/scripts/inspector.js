// An action is asked about if its form says so, and is sent once however often its button is pressed.
let isLeaving = false;
addEventListener("pageshow", () => isLeaving = false);
document.addEventListener("submit", event => {
  const question = event.target.dataset.confirm;
  if (isLeaving || (question && !confirm(question))) return event.preventDefault();
  isLeaving = true;
  setTimeout(() => isLeaving = false, 2000);
  // A form that asks for the address on show would only scroll to its anchor, and a query would not be run again.
  const asked = "?" + new URLSearchParams(new FormData(event.target, event.submitter));
  if (event.target.method == "get" && asked == location.search) {
    event.preventDefault();
    location.hash = new URL(event.target.action).hash;
    location.reload();
  }
});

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
