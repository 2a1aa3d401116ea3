// Finds a field again after an update or a reload, so that its draft stays with it.
//
// A field belongs to the nearest element around it that has an id, its owner. Any row between the two has no id, and
// so must be unchanged. Nothing is matched for being similar.

// A form's fields hide its own properties, so these are reached through the prototypes.
const attribute = (node, name) => node.nodeType == 1 && Element.prototype.getAttribute.call(node, name) || "";
const childrenOf = node => [...Reflect.get(Node.prototype, "childNodes", node)];
const parentOf = node => Reflect.get(Node.prototype, "parentNode", node);
const within = node => [node, ...childrenOf(node).flatMap(within)];
const controlOf = node => node.nodeName == "OPTION" && node.closest("select") || node;
const isField = node => /^(INPUT|TEXTAREA|SELECT|OPTION)$/.test(node.nodeName);
const isBox = node => node.nodeName == "INPUT" && /^(checkbox|radio)$/.test(node.type);
const isHidden = node => node.nodeName == "INPUT" && node.type == "hidden";
const isToken = node => /^(request|version)|token/.test(attribute(node, "name"));  // which differs at each render

// The value or the link that the server gave a node, as opposed to what a visitor types.
function fixedValue(node) {
  if (isBox(node) || node.nodeName == "OPTION" || node.type == "submit") return node.value;
  return isHidden(node) && !isToken(node) ? node.value : attribute(node, "href");
}

// Fields of one kind may be the same field of different rows. A number or a lone letter may be a row's position.
const wordsOf = node => [attribute(controlOf(node), "name"), fixedValue(node)];
function kindOf(node) {
  const words = wordsOf(node).map(text => text.replace(/\d+|^.$/g, "#"));
  return JSON.stringify([node.nodeName, attribute(node, "type"), ...words]);
}

// All that some nodes show, submit and lead to.
function contentOf(nodes) {
  return nodes.flatMap(within).flatMap(node => {
    if (node.nodeType == 3) return /^(TEXTAREA|SCRIPT)$/.test(parentOf(node).nodeName) ? [] : node.nodeValue.trim();
    return [fixedValue(node), ...["action", "formaction", "src"].map(name => attribute(node, name))];
  }).filter(Boolean).join("\n");
}

// Gives what finds the element that a node belongs to. An id that several elements have tells nothing, and a field's
// own id is often its position, for its label's sake.
function ownerFinder(body, nodes) {
  const byId = Map.groupBy(nodes, node => attribute(node, "id"));
  const isOwner = node => attribute(node, "id") && byId.get(attribute(node, "id")).length == 1 &&
    !/^(INPUT|TEXTAREA|SELECT|BUTTON)$/.test(node.nodeName);
  const ownerOf = node => node == body || isOwner(node) ? node : ownerOf(parentOf(node));
  return ownerOf;
}

// Tells apart the children of an element that each hold a field of one kind. It gives a text for each.
function rowTexts(parent, rows) {
  // Rows that have text between them have no element around each, so any of the list's text may be theirs.
  const children = childrenOf(parent), rowSet = new Set(rows);
  const isLoose = node => !rowSet.has(node) && !attribute(node, "for");
  const between = children.slice(children.indexOf(rows[0]), children.indexOf(rows.at(-1))).filter(isLoose);
  const isFlat = contentOf(between) || rows[0]?.nodeName == "DD";
  const shared = isFlat ? contentOf(children.filter(isLoose)) : "";
  const texts = rows.map(row => contentOf([row, ...isField(row) && row.labels || []]));
  const twins = Map.groupBy(rows, (row, at) => texts[at]);
  return texts.map((text, at) => [shared, text, twins.get(text).indexOf(rows[at]), twins.get(text).length].join());
}

// Pairs each field with its place: a key, the texts of all the elements that lead down to it, and those of the rows.
function pathsTo(fields, owner, loneRow, keyOf) {
  const holders = new Set();
  for (const field of fields) for (let node = field; node != owner; node = parentOf(node)) holders.add(node);
  const paths = new Map([[owner, {all: [], rows: []}]]);
  for (const [node, {all, rows}] of paths) {  // which goes on to those that it adds
    const children = childrenOf(node).filter(child => holders.has(child));
    rowTexts(node, children).map(text => `${all.length} ${text}`).forEach((text, at) => {
      const isRow = children.length > 1 || /^(LI|TR|DD)$/.test(children[at].nodeName) || loneRow.includes(children[at]);
      paths.set(children[at], {all: [...all, text], rows: isRow ? [...rows, text] : rows});
    });
  }
  return fields.map(field => [field, {key: JSON.stringify([kindOf(field), keyOf(field)]), ...paths.get(field)}]);
}

// Where a field's entry would be sent. An id with a digit is most likely a row's, whose other values may change.
function addressOf(field, owner, ownerOf) {
  const form = controlOf(field).form ?? field, isNumbered = /\d/.test(attribute(owner, "id"));
  const counts = node => !isNumbered || /(^|[^a-z])(id|pk|key|slug)$|Id$/.test(node.name);
  const hidden = within(form).filter(node => isHidden(node) && ownerOf(node) == owner && counts(node));
  return [attribute(form, "action"), ...isNumbered ? [] : wordsOf(field), ...hidden.map(fixedValue)].filter(Boolean);
}

// A list of one row looks like a plain form. So a lone field that is numbered, or has no form and no lasting id, is
// taken for such a row, along with what stands beside it. This gives the elements of that row.
function loneRowOf(field) {
  const control = controlOf(field), isPlain = control.form || /^\D+$/.test(control.id);
  if (!("form" in control) || isPlain && !/\d/.test(wordsOf(field))) return [];
  return field == control ? [field, parentOf(field)] : [field];
}

// Gives the places of the fields that have one kind and one owner.
function placesUnder(owner, fields, ownerOf) {
  const id = attribute(owner, "id");
  if (/^(LI|TR)$/.test(owner.nodeName)) {  // this is surely one row, so in it a field's name is enough
    const nameOf = (field, at) => fields.length > 1 && JSON.stringify([wordsOf(field), field.nodeName == "A" && at]);
    return [...Map.groupBy(fields, nameOf)].flatMap(([name, twins]) => pathsTo(twins, owner, [], () => [id, name]));
  }
  const loneRow = fields.length == 1 && !/\d/.test(id) ? loneRowOf(fields[0]) : [];
  return pathsTo(fields, owner, loneRow, field => [id, addressOf(field, owner, ownerOf)]);
}

// Gives the place of each of a page's elements that is of one of these kinds.
function placesIn(body, kinds) {
  const nodes = kinds.length ? within(body).filter(node => node.nodeType == 1) : [];
  const ownerOf = ownerFinder(body, nodes), byKind = Map.groupBy(nodes, kindOf);
  const groups = [...new Set(kinds)].flatMap(kind => [...Map.groupBy(byKind.get(kind) ?? [], ownerOf)]);
  return new Map(groups.flatMap(([owner, fields]) => placesUnder(owner, fields, ownerOf)));
}

// Gives what finds a page's element by the place that it had before. What is a row in either page must be in both.
function finderIn(body, kinds) {
  const byKey = Map.groupBy(placesIn(body, kinds), ([, place]) => place.key);
  const fits = (one, other) => one.rows.every(text => other.all.includes(text));
  return old => byKey.get(old?.key)?.find(([, place]) => fits(old, place) && fits(place, old))?.[0];
}

// The property that holds what a visitor has entered in a node.
function stateOf(node) {
  if (!isField(node)) return "open";
  return node.nodeName == "OPTION" ? "selected" : isBox(node) ? "checked" : node.type == "file" ? "files" : "value";
}

// Whether a field differs from its markup.
function differs(node) {
  if (node.nodeName == "OPTION") return node.selected != node.defaultSelected;
  if (isBox(node)) return node.checked != node.defaultChecked;
  return /^(INPUT|TEXTAREA)$/.test(node.nodeName) && node.value != node.defaultValue;
}
