// What melee tells a developer on a page of the app. It is outside the body, which an update may replace.
function styled(name, style, ...children) {
  const node = document.createElement(name);
  node.style = `all: revert; font: inherit; color: inherit; ${style}`;  // so that the app's styles do not reach it
  node.append(...children);
  return node;
}

// Puts the children in the note with that id. With none, it removes the note.
function showNote(id, role, children) {
  document.getElementById(id)?.remove();
  const panel = document.getElementById("melee-notes") ?? styled("aside", "position: sticky; bottom: 0;" +
    "z-index: 2147483647; max-height: 45vh; overflow: auto; overflow-wrap: anywhere;" +
    "font: 13px/1.45 ui-monospace, monospace; color: #fff; background: #8b1a1a");
  panel.id = "melee-notes";
  if (children.length) panel.append(Object.assign(styled("div", "padding: .8em 1em", ...children), {id, role}));
  if (!panel.firstChild) panel.remove();
  else if (!panel.isConnected) document.documentElement.append(panel);
}
