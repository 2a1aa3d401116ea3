// A form's fields hide its own properties, so these are reached through the prototypes.
const attribute = (node, name) => node.nodeType == 1 && Element.prototype.getAttribute.call(node, name) || "";
const childrenOf = node => [...Reflect.get(Node.prototype, "childNodes", node)];
const parentOf = node => Reflect.get(Node.prototype, "parentNode", node);
const within = node => [node, ...childrenOf(node).flatMap(within)];
const isBox = node => /^(checkbox|radio)$/.test(node.type);
const withoutNumbers = text => text.replace(/\d+/g, "#");

const used = new WeakSet();  // a list shows its first option though nobody has chosen it
for (const type of ["change", "focusin"]) document.addEventListener(type, event => used.add(event.target), true);
const isEdited = node =>
  node.nodeName == "OPTION" ? node.selected != node.defaultSelected && used.has(node.closest("select")) :
  isBox(node) ? node.checked != node.defaultChecked :
  /^(INPUT|TEXTAREA)$/.test(node.nodeName) && node.value != node.defaultValue;
const isTouched = node => node == document.activeElement || node.open === true || isEdited(node);

function reset(node) {
  if (node.nodeName == "OPTION") node.selected = node.defaultSelected;
  else if (isBox(node)) node.checked = node.defaultChecked;
  else if (isEdited(node)) node.value = node.defaultValue;
}

// What tells one row from another: its text, its keys, which are what it would submit or lead to, and its address.
const textsOf = nodes => nodes.filter(node => node.nodeType == 3 && parentOf(node).nodeName != "TEXTAREA")
  .map(node => node.nodeValue.trim()).filter(Boolean);
const keysOf = nodes => nodes.flatMap(node => {
  const isTyped = node.nodeName == "INPUT" && !/^(hidden|radio|checkbox|submit)$/.test(node.type);
  return ["action", "formaction", "href", "src", "name", ...isTyped ? [] : ["value"]]
    .filter(name => attribute(node, name)).map(name => `${name} ${attribute(node, "name")}=${attribute(node, name)}`);
});
const isChoice = node => isBox(node) || node.nodeName == "OPTION";
const kindOf = node => [node.nodeName, node.type, withoutNumbers(attribute(node, "name"))].join();
const hiddenIdsIn = node => [...Element.prototype.querySelectorAll.call(node, "input[type=hidden]")]
  .filter(each => /^(?!request|version).*(id|pk|key|slug)$/i.test(each.name));

// A field's address is what tells the server which row it is for, as far as that is inside `row`.
function addressOf(field, row) {
  const control = field.closest("select") ?? field;
  const names = ["name", "id"].map(name => attribute(control, name)).filter(name => /\d/.test(name));
  let node = field, ids = [];
  for (; node != row && node.nodeName != "FORM"; node = parentOf(node))
    if (!ids.length) ids = hiddenIdsIn(parentOf(node));
  return [...names, isChoice(field) && attribute(field, "value"), attribute(node, "action"),
    ...ids.map(each => each.value)].filter(Boolean).join(" ");
}

// Rows with no element around each have their text beside them. What lies between two of them is split at a line's
// end, or else goes to the box before it or the field after it, whichever fits what is around the first and the last.
function besideRows(lists) {
  const beside = (row, way, rows) => {
    const found = [];
    for (let next = row[way]; next && !rows.has(next); next = next[way])
      if (next.nodeType == 1 || next.nodeValue.trim()) found.push(next);
    return found;
  };
  const all = new Set(lists.flat()), rows = lists.find(rows => rows[1]) ?? [];
  const [above, below] = ["previousSibling", "nextSibling"].map(way => row => beside(row, way, all));
  const gap = rows[1] && parentOf(rows[0]) == parentOf(rows[1]) ? below(rows[0]).map(node => node.nodeName) : [];
  const starts = (nodes, names) => names.every((name, at) => nodes[at]?.nodeName == name);
  const splits = [...gap.flatMap((name, at) => /^[BH]R$/.test(name) ? [at + 1] : []),
    ...gap.length && isBox(rows[0]) ? [gap.length, 0] : [0, gap.length]];
  const split = !gap.length ? 0 : splits.find(at =>
    starts(below(rows.at(-1)), gap.slice(0, at)) && starts(above(rows[0]), gap.slice(at).reverse())) ?? splits[0];
  return row => [...above(row).slice(0, gap.length - split).reverse(), row, ...below(row).slice(0, split)];
}

// Given a text for each old and each new row, gives what blanks the numbers in it that only count the rows.
function positionBlanker(lists) {
  const offsets = lists.flatMap(texts => texts.map((text, at) => text.match(/\d+/g)?.map(each => each - at) ?? []));
  const counts = offsets[0].map((offset, at) => offset >> 1 == 0 && offsets.every(each => each[at] == offset));
  return (text, at = 0) => text.replace(/\d+/g, number => counts[at++] ? "#" : number);
}

// For each mark, the one row that has it, or null if several do.
function ownersOf(rows) {
  const owners = new Map();
  for (const row of rows) for (const mark of row.marks) owners.set(mark, owners.has(mark) ? null : row);
  return owners;
}

// Gives what finds the new row for an old one and its field. Only a mark that is in one row on each side can tell.
function rowFinder(olds, news, kind) {
  const around = besideRows([olds, news]), sides = [olds, news].map(rows => rows.map(node => {
    const nodes = around(node).flatMap(within), fields = within(node).filter(each => kindOf(each) == kind);
    return {node, texts: textsOf(nodes), keys: keysOf(nodes), addresses: fields.map(each => addressOf(each, node))};
  }));
  const [blankAddress, blankText] = [row => row.addresses[0], row => row.texts.join()]
    .map(text => positionBlanker(sides.map(rows => rows.map(text))));
  for (const row of sides.flat()) {
    row.text = blankText(row.texts.join()), row.addresses = row.addresses.map(each => blankAddress(each));
    row.wholes = [`text ${row.text}`, `wording ${withoutNumbers(row.text)}`, `all ${row.text} ${row.keys}`];
    row.parts = [...new Set(row.texts.map(withoutNumbers))];
    row.marks = new Set([...row.addresses.map(each => `at ${each}`), ...row.wholes, ...row.parts]);
  }
  const [before, after] = sides, [had, has] = sides.map(ownersOf), rows = new Map(before.map(row => [row.node, row]));
  const isStill = olds.length == news.length &&
    before.every((row, at) => `${[...row.marks]}` == `${[...after[at].marks]}`);
  return (node, field) => {
    const old = rows.get(node), address = blankAddress(addressOf(field, node));
    const follow = mark => had.get(mark) == old && has.get(mark), size = parts => parts.join("").length;
    if (isStill) return after[before.indexOf(old)].node;
    // If its words have changed too, then more of its own must have stayed than gone, and all of its keys.
    const own = old.parts.filter(part => had.get(part) == old && has.get(part) !== null);
    const hasMost = row => row && 2 * size(own.filter(part => follow(part) == row)) > size(own) &&
      old.keys.every(key => row.keys.includes(key) || (address.includes("#") && /\d/.test(key)));
    const isNamed = address.includes("#") ? /\d/.test(address) : address;  // by more than its position
    const fresh = [isNamed && `at ${address}`, ...old.wholes].map(follow).find(Boolean) ??
      own.map(follow).find(hasMost);
    if (fresh && (fresh.addresses.includes(address) || (fresh.text == old.text && !isChoice(field)))) return fresh.node;
  };
}

// The nearest texts above the end of a chain of nodes.
const headingOf = chain => chain.toReversed().map(node => {
  const earlier = childrenOf(parentOf(node)), above = earlier.slice(0, earlier.indexOf(node));
  return textsOf(above.filter(each => !/^(LABEL|BUTTON|SELECT)$/.test(each.nodeName)).flatMap(within));
}).find(texts => texts.length) ?? [];

// Whether the form around two chains is still about the same thing, and has not gone on to the next question.
function isSameForm(chain, twins) {
  const forms = [chain, twins].map(nodes => parentOf(nodes.at(-1)).closest("form"));
  if (forms.includes(null)) return true;
  const [had, has] = forms.map(form => Map.groupBy(hiddenIdsIn(form), node => node.name));
  const isSameId = ([name, [old, ...more]]) => more[0] || has.get(name)?.length != 1 || /\d/.test(name) ||
    has.get(name)[0].value == old.value;
  if ([...had].every(isSameId) && attribute(forms[0], "action") == attribute(forms[1], "action")) return true;
  const [above, now] = [chain, twins].map(headingOf);
  return above.filter(text => !now.includes(text)).length <= above.length / 4;
}

// Whether a field with no others like it is still the same one. In a list it is a row like any other. Elsewhere it is,
// unless both what it submits and the text above it have changed.
function isSameLoneField(chain, twins) {
  const [field, twin] = [chain.at(-1), twins.at(-1)], depth = chain.findLastIndex(node =>
    /^(LI|TR|DL)$/.test(node.nodeName) || (field.type == "radio" && node.textContent.trim()));
  if (depth >= 0) return rowFinder([chain[depth]], [twins[depth]], kindOf(field))(chain[depth], field);
  const keys = nodes => keysOf(within(nodes.findLast(node => node.nodeName == "FORM") ?? nodes.at(-1))
    .filter(node => node.nodeName != "OPTION")).join();
  const [above, now] = [chain, twins].map(nodes => headingOf(nodes).map(withoutNumbers));
  if ((isChoice(field) && field.value != twin.value) || !isSameForm(chain, twins)) return false;
  return keys(chain) == keys(twins) || !above.length || now.some(text => above.includes(text)) ||
    (field.id && field.id == twin.id);
}

// The new nodes for a chain of old ones, which leads from one of `olds` down to a field.
function twinsOf(chain, olds, news, finders) {
  const field = chain.at(-1), kind = kindOf(field), twins = [];
  const leads = (node, depth) => node.nodeName == chain[depth].nodeName &&
    (depth == chain.length - 1 ? kindOf(node) == kind : childrenOf(node).some(child => leads(child, depth + 1)));
  let isKnown = false;  // whether its row has been told from others
  for (const [depth, node] of chain.entries()) {
    [olds, news] = [olds, news].map(nodes => nodes.filter(each => leads(each, depth)));
    // A field's own id is often its position, for its label's sake. An id that several rows have tells nothing.
    const isLone = olds.length < 2 && news.length < 2, id = "form" in node ? "" : attribute(node, "id");
    const [namesakes, named] = [olds, news].map(nodes => nodes.filter(each => attribute(each, "id") == id));
    const hasId = id && namesakes.length < 2 && named.length < 2, path = [kind, ...chain.map(each => each.nodeName)];
    if (!news.length) return;
    if (!hasId && !isLone && finders.get(olds[0])?.path != `${path}`)  // many fields may ask about the same rows
      finders.set(olds[0], {path: `${path}`, find: rowFinder(olds, news, kind)});
    const twin = hasId ? named[0] : isLone ? news[0] : finders.get(olds[0]).find(node, field);
    if (!twin) return;
    if (!isKnown && !isLone && node.nodeName != "OPTION") {
      if (!isSameForm([...chain.slice(0, depth), olds[0]], [...twins, news[0]])) return;
      isKnown = true;
    }
    isKnown ||= hasId && /^(LI|TR|ARTICLE|P)$/.test(node.nodeName);
    twins.push(twin);
    [olds, news] = [childrenOf(node), childrenOf(twin)];
  }
  return isKnown || isSameLoneField(chain, twins) ? twins : undefined;
}

// Ties each touched field, and the nodes around it, to their new versions. It also gives the fields that have none.
function tie(olds, news) {
  const ties = new Map(), lost = [], finders = new Map();
  const isFree = (one, other) => (ties.get(one) ?? other) == other;
  for (const root of olds)
    for (const field of within(root).filter(node => node.nodeType == 1 && node != document.body && isTouched(node))) {
      const chain = [field];
      while (chain[0] != root) chain.unshift(parentOf(chain[0]));
      const twins = twinsOf(chain, olds, news, finders);
      if (twins?.every((twin, depth) => isFree(twin, chain[depth]) && isFree(chain[depth], twin)))
        twins.forEach((twin, depth) => ties.set(twin, chain[depth]).set(chain[depth], twin));
      else lost.push(field);
    }
  return [ties, lost];
}
