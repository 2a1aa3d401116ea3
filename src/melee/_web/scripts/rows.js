// Gives each field its keys, by which its draft is found again after an update or a reload.
//
// A field belongs to the nearest element around it that has an id. If it is in a row that has no id, its keys also
// hold all that the row shows and submits, so any change to that row drops the draft. Keys match exactly or not at
// all: no draft goes to a row for being similar.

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
function kindOf(node) {
  const words = [attribute(controlOf(node), "name"), fixedValue(node)].map(text => text.replace(/\d+|^.$/g, "#"));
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

// For fields of one kind and one owner, gives the elements that lead down to each: its text, and whether it is a row.
function pathsTo(fields, owner) {
  const holders = new Set(), paths = new Map();
  for (const field of fields) for (let node = field; node != owner; node = parentOf(node)) holders.add(node);
  (function descend(node, path) {
    paths.set(node, path);
    const rows = childrenOf(node).filter(child => holders.has(child));
    rowTexts(node, rows).forEach((text, at) => {
      const isRow = rows.length > 1 || /^(LI|TR|DD)$/.test(rows[at].nodeName);
      descend(rows[at], [...path, {text: `${path.length} ${text}`, isRow}]);
    });
  })(owner, []);
  return paths;
}

// Where a field's entry would be sent. Its owner may be a whole list, whose only row another can replace.
function addressOf(field, owner, ownerOf) {
  const id = attribute(owner, "id"), control = controlOf(field);
  if (/^(LI|TR)$/.test(owner.nodeName)) return [];  // these are never a list
  const form = control.form ?? control;
  const namesRow = node => !id || /(^|[^a-z])(id|pk|key|slug)$|Id$/.test(node.name);
  const hidden = within(form).filter(node => isHidden(node) && ownerOf(node) == owner && namesRow(node));
  // In a row that is numbered by its id, a number in the field's name or value may be the row's position.
  const own = /\d/.test(id) ? [] : [attribute(control, "name"), fixedValue(field)];
  return [attribute(form, "action"), ...own, ...hidden.map(fixedValue)].filter(Boolean);
}

// A field with no id and no row around it is that of a plain form, unless it has no form or is numbered like a row.
function textBeside(field) {
  const control = controlOf(field), isNumbered = /\d/.test(attribute(control, "name") + fixedValue(field));
  return isField(field) && (isNumbered || !(control.form || control.id)) ? contentOf([parentOf(field)]) : "";
}

// Gives the keys of each of a page's elements that is of one of these kinds. The first is its key now. The others are
// those that it would have if an element around it, which may be a list's only row, had other rows beside it.
function keysIn(body, kinds) {
  const keys = new Map(), nodes = kinds.length ? within(body).filter(node => node.nodeType == 1) : [];
  const ownerOf = ownerFinder(body, nodes), byKind = Map.groupBy(nodes, kindOf);
  for (const kind of new Set(kinds)) {
    for (const [owner, fields] of Map.groupBy(byKind.get(kind) ?? [], ownerOf)) {
      const id = attribute(owner, "id"), paths = pathsTo(fields, owner);
      for (const field of fields) {
        const path = paths.get(field), address = addressOf(field, owner, ownerOf);
        keys.set(field, [null, ...path.filter(step => !step.isRow)].map(supposed => {
          const rows = path.filter(step => step.isRow || step == supposed).map(step => step.text);
          return JSON.stringify([kind, id, address, id || rows.length ? rows : textBeside(field)]);
        }));
      }
    }
  }
  return keys;
}

// Gives what finds a page's element by the keys that it had before.
function finderIn(body, kinds) {
  const all = [...keysIn(body, kinds)], byFirst = new Map(all.map(([node, keys]) => [keys[0], node]));
  const byAny = new Map(all.flatMap(([node, keys]) => keys.map(key => [key, node])));
  return keys => byAny.get(keys[0]) ?? keys.map(key => byFirst.get(key)).find(Boolean);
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
