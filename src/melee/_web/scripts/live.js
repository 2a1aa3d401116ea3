const flag = (name, isOn) => document.documentElement.toggleAttribute(name, isOn);
const me = Date.now() + Math.random(), others = new Map(), channel = new BroadcastChannel("melee live pages");
let source, timer, shown, isEnded, isCurrent, failures = 0, stamp = facts.stamp;
const announce = (isHere, isNew) => channel.postMessage({page: me, isHere, isNew});
const mayStay = () => [...others].filter(([page, at]) => page < me && at > Date.now() - 10000).length < 3;
channel.onmessage = ({data}) => {
  data.isHere ? others.set(data.page, Date.now()) : others.delete(data.page);
  if (data.isNew && !document.hidden && !isEnded) announce(true);
  if (source && isCurrent && !mayStay()) connectIn(500);
};
setInterval(() => !document.hidden && !isEnded && announce(true), 3000);

function report(isStale, error) {
  flag("data-stale", isStale);
  const boxes = error ? [styled("pre", "margin: 0; white-space: pre-wrap", error)] : [];
  showNote("melee-error", "alert", boxes);
}
// The server now makes this page for someone else, as after a sign-in. Nothing of the last visitor's may stay.
function startAgain() {
  const wasJustReloaded = !shown && performance.getEntriesByType("navigation")[0]?.type == "reload";
  if (wasJustReloaded) return stamp = "", connectIn(0);  // its filters differ at each request, so this would never end
  source.close(), clearTimeout(timer), report(true);
  within(document.body).forEach(reset);  // Firefox would fill the fields in again
  location.reload();
}
function connectIn(milliseconds) {
  source?.close(), source = null, clearTimeout(timer);
  if (!document.hidden && !isEnded) timer = setTimeout(connect, milliseconds);
}
function heard() {
  isCurrent = true, failures = 0, flag("data-ended", false), clearTimeout(timer);
  timer = setTimeout(lose, 40000);  // the server sends a pulse every 15 s, so the network has gone
  if (!mayStay()) connectIn(500);
}
function lose() {
  report(true), connectIn(1000 * Math.min(++failures, 3));
}
function connect() {
  isCurrent = false, timer = setTimeout(lose, 40000);
  const url = `${location.origin}${location.pathname}${location.search || "?"}&_melee_page=${stamp}`;
  const mine = source = new EventSource(url);
  mine.onmessage = ({data}) => {
    if (data != "null" && data != shown) show(JSON.parse(shown = data));
    report(data == "null"), heard();  // the method has returned None, so there is no such page now
  };
  mine.addEventListener("failed", ({data}) => (report(true, JSON.parse(data)), heard()));
  mine.addEventListener("pulse", heard);
  mine.addEventListener("changed", startAgain);
  mine.addEventListener("ended", () => (isEnded = true, flag("data-ended", true), announce(false), connectIn(0)));
  mine.onerror = () => {
    if (mine.readyState == mine.CLOSED && !failures)  // it was refused, and EventSource does not say how
      fetch(url, {method: "HEAD", headers: {accept: "text/event-stream"}})
        .then(reply => reply.status == 404 && flag("data-ended", true), () => {});
    lose();
  };
}
function follow() {
  announce(!document.hidden && !isEnded, true), connectIn(0);
}
document.addEventListener("visibilitychange", follow);
addEventListener("focus", follow);  // a first sign-in in another window closes no stream, since there was no session
follow();
addEventListener("pagehide", () => (announce(false), source?.close(), source = null));  // or it would seem refused
addEventListener("pageshow", event => event.persisted && follow());
