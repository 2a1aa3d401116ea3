// Keeps a page current that is not a live route's: one that reads many objects, or one that answers a refused form.
// At each event from `changes`, it fetches `path` again and swaps the elements that are marked data-live.
(() => {
  const {path, changes} = document.currentScript.dataset;
  const parts = page => [...page.querySelectorAll("[data-live]")];
  const stale = isStale => document.documentElement.toggleAttribute("data-stale", isStale);
  let source, later, fetches = Promise.resolve();

  async function fetchAgain() {
    const reply = await fetch(path, {cache: "no-store"});
    if (stale(!reply.ok)) return;
    const fresh = parts(new DOMParser().parseFromString(await reply.text(), "text/html"));
    parts(document).forEach((part, index) => part.isEqualNode(fresh[index]) || part.replaceWith(fresh[index]));
    const refusal = document.querySelector(".refusal");
    if (refusal?.dataset.about && !document.getElementById(refusal.dataset.about)) refusal.remove();
  }

  function refresh() {
    fetches = fetches.then(fetchAgain).catch(() => stale(true));  // one at a time, so that the newest is shown last
  }

  function listen() {
    source?.close();
    if (document.hidden) return;  // a browser has only six connections to a server
    source = new EventSource(changes);
    source.onerror = () => stale(true);
    source.onopen = source.onmessage = () => {
      refresh();
      clearTimeout(later);
      later = setTimeout(refresh, 1000);  // for what a consumer writes, which comes a moment after its cause
    };
  }

  history.replaceState(null, "", path);  // so that a reload does not send a refused form again
  document.addEventListener("visibilitychange", listen);
  listen();
})();
