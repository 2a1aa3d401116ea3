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
  const isField = node => /^(INPUT|TEXTAREA|SELECT|OPTION)$/.test(node.nodeName);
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
function show(html) {
  const top = page => [...page.querySelectorAll("[data-live]:not([data-live] *)")];
  const page = new DOMParser().parseFromString(html, "text/html");
  let olds = top(document), news = top(page), [ties, lost] = tie(olds, news);
  let matches = olds.map((old, index) => {
    const id = attribute(old, "id");
    return id ? news.find(node => attribute(node, "id") == id) : news[index];
  });
  // If live elements have come, gone or moved, only the whole page can say where they belong.
  const hasMoved = (match, index) => !match || (ties.get(olds[index]) ?? match) != match;
  if (olds.length != news.length || matches.some(hasMoved)) {
    olds = [document.body], matches = [page.body];
    [ties, lost] = tie(olds, matches);
  }
  for (const field of lost) field.blur(), reset(field);
  // A browser keeps what was once entered, even after it has been saved and the server has changed it again.
  const unedited = [...ties.keys()].filter(node => node.nodeName != "OPTION" && !isEdited(node));
  // Boxes and options untick each other as they are renamed and moved.
  const chosen = [...ties.keys()].filter(node => document.contains(node) && isEdited(node)).flatMap(node =>
    node.checked === true ? [[node, "checked"]] : node.selected === true ? [[node, "selected"]] : []);
  olds.forEach((old, index) => morph(old, matches[index], ties));
  unedited.forEach(reset);
  for (const [node, property] of chosen) node[property] = true;
}
