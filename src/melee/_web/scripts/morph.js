const used = new WeakSet();  // a list shows its first option though nobody has chosen it
for (const type of ["change", "focusin"]) document.addEventListener(type, event => used.add(event.target), true);
const isEdited = node => differs(node) && (node.nodeName != "OPTION" || used.has(controlOf(node)));
const isTouched = node => node == document.activeElement || node.open === true || isEdited(node);

function reset(node) {
  if (node.nodeName == "OPTION") node.selected = node.defaultSelected;
  else if (isBox(node)) node.checked = node.defaultChecked;
  else if (isEdited(node)) node.value = node.defaultValue;
}

// Gives each node in `olds` that the visitor has touched, with its new version in `page` if it has one.
function findTwins(olds, page) {
  const touched = olds.flatMap(within).filter(node => node.nodeType == 1 && node != document.body && isTouched(node));
  const kinds = touched.map(kindOf), places = placesIn(document.body, kinds), find = finderIn(page.body, kinds);
  return new Map(touched.map(node => [node, find(places.get(node))]));
}

// Ties touched nodes, and those around them, to their new versions, so that `morph` keeps them. That leaves out any
// whose surroundings have another shape now.
function tie(twins, olds, news) {
  const ties = new Map(), roots = new Map(olds.map((old, index) => [old, news[index]]));
  const isFree = (one, other) => (ties.get(one) ?? other) == other;
  function tieUpwards(node, twin) {
    if (node.nodeName != twin?.nodeName || !isFree(node, twin) || !isFree(twin, node)) return false;
    const fits = roots.has(node) ? roots.get(node) == twin : tieUpwards(parentOf(node), parentOf(twin));
    if (fits) ties.set(node, twin).set(twin, node);
    return fits;
  }
  for (const [node, twin] of twins) tieUpwards(node, twin);
  return ties;
}

// Gives what enters a node's draft into another node, even after the first has been reset.
function carry(node) {
  const state = stateOf(node), hasDraft = node.open === true || isEdited(node);
  const hasFocus = node == document.activeElement, caret = [node.selectionStart, node.selectionEnd];
  const entry = state == "files" ? node.cloneNode().files : node[state];
  return heir => {
    if (hasDraft) heir[state] = entry, used.add(controlOf(heir));
    if (hasFocus) heir.focus({preventScroll: true});
    if (hasFocus && typeof caret[0] == "number") heir.setSelectionRange(...caret);
  };
}

function morph(old, fresh, ties) {
  if (!ties.has(old) && old.isEqualNode(fresh)) return;
  if (old.nodeType != 1) return void (old.nodeValue = fresh.nodeValue);
  for (const name of old.getAttributeNames())
    if (!fresh.hasAttribute(name) && !(name == "open" && ties.has(old))) old.removeAttribute(name);
  for (const name of fresh.getAttributeNames())
    if (old.getAttribute(name) != fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  const olds = childrenOf(old), news = childrenOf(fresh);
  const pairs = news.map(node => ties.get(node)), kept = new Set(pairs);
  // The others pair up if they are equal, and then by their kind. A field has a value of its own, so it is made anew.
  for (const key of [node => node.outerHTML ?? node.nodeName + node.nodeValue,
                     node => isField(node) ? node : node.nodeName + attribute(node, "id")]) {
    const free = Map.groupBy(olds.filter(node => !kept.has(node)).reverse(), key);
    news.forEach((node, index) => kept.add(pairs[index] ??= free.get(key(node))?.pop()));
  }
  for (const node of olds) if (!kept.has(node)) old.removeChild(node);
  let at = old.firstChild;
  news.forEach((child, index) => {
    const node = pairs[index];  // moving what is focused would undo that, so the rest moves around it
    if (node && (node == at || Node.prototype.contains.call(node, document.activeElement))) at = node.nextSibling;
    else old.insertBefore(node ?? child.cloneNode(true), at);
    if (node) morph(node, child, ties);
  });
}

// The old elements that an update changes, and the new version of each.
function liveParts(page) {
  const [olds, news] = [document, page].map(each => [...each.querySelectorAll("[data-live]:not([data-live] *)")]);
  const matches = olds.map((old, index) => {
    const id = attribute(old, "id");
    return id ? news.find(node => attribute(node, "id") == id) : news[index];
  });
  // If live elements have come, gone or moved, only the whole page can say where they belong.
  const isStill = olds.length == news.length && matches.every((match, index) => match == news[index]);
  return isStill ? [olds, news] : [[document.body], [page.body]];
}

function show(html) {
  const page = new DOMParser().parseFromString(html, "text/html"), [olds, news] = liveParts(page);
  const twins = findTwins(olds, page), ties = tie(twins, olds, news);
  const untied = [...twins].filter(([node, twin]) => !twin || ties.get(node) != twin);
  const carried = untied.filter(([, twin]) => twin).map(([node, twin]) => [carry(node), twin]);
  for (const [node] of untied) node.blur(), reset(node);
  // A browser keeps what was once entered, even after it has been saved and the server has changed it again.
  const unedited = [...ties.keys()].filter(node => node.nodeName != "OPTION" && !isEdited(node));
  // Boxes and options untick each other as they are renamed and moved.
  const chosen = [...twins.keys()].filter(node => isEdited(node) && node[stateOf(node)] === true);
  olds.forEach((old, index) => morph(old, news[index], ties));
  unedited.forEach(reset);
  for (const node of chosen) node[stateOf(node)] = true;
  // The old elements now have the shape of the new, so a node is at the same place in both.
  const [shown, wanted] = [olds, news].map(roots => carried.length ? roots.flatMap(within) : []);
  for (const [enter, twin] of carried) if (wanted.includes(twin)) enter(shown[wanted.indexOf(twin)]);
}
