// The browser's end of lib/chat.py.

const [posts, here, typing, form] = ["posts", "here", "typing", "say"].map(id => document.getElementById(id));
const unconfirmed = new Map();  // our posts that the room has not sent back yet, by id
const typists = new Map();  // the time at which each name last typed
let socket, failures = 0, typedAt = 0;

function connect() {
  socket = new WebSocket(`${location.origin.replace("http", "ws")}/chat/socket`);
  socket.onmessage = ({data}) => receive(JSON.parse(data));
  socket.onclose = () => {
    here.textContent = "Reconnecting…";
    setTimeout(connect, Math.min(250 * 2 ** failures++, 3000));
  };
}

function send(message) {
  if (socket.readyState == WebSocket.OPEN) socket.send(JSON.stringify(message));
}

function receive(message) {
  if (message.history) {  // the first message of each connection
    failures = 0;
    posts.replaceChildren();
    message.history.forEach(confirmed);
    unconfirmed.forEach(submit);
  }
  if (message.post) confirmed(message.post), typists.delete(message.post.who);
  if (message.here) here.textContent = `${message.here.length} here: ${message.here.join(", ")}`;
  if (message.typing) typists.set(message.typing, Date.now()), setTimeout(showTypists, 3100);
  showTypists();
}

function confirmed(post) {
  if (unconfirmed.delete(post.id)) document.getElementById(`post-${post.id}`)?.remove();  // the room decides the order
  show(post);
}

function submit(post) {
  show({...post, who: "Sending…"});
  send(post);
}

// A post that is there already is replaced, which is how the bot's answer grows.
function show({id, who, text}) {
  const item = document.getElementById(`post-${id}`) ?? posts.appendChild(document.createElement("li"));
  item.id = `post-${id}`;
  item.className = id.endsWith("-answer") ? "bot" : who == posts.dataset.name || unconfirmed.has(id) ? "mine" : "";
  item.replaceChildren(Object.assign(document.createElement("b"), {textContent: who}), " ", text);  // never as HTML
}

function showTypists() {
  const names = [...typists.keys()].filter(name => Date.now() - typists.get(name) < 3000);
  typing.textContent = names.length ? `${names.join(", ")} ${names.length > 1 ? "are" : "is"} typing…` : "";
}

form.oninput = () => {
  if (Date.now() - typedAt > 1000) typedAt = Date.now(), send({typing: true});
};

form.onsubmit = event => {
  event.preventDefault();
  const post = {id: crypto.getRandomValues(new Uint32Array(3)).join("x"), text: form.elements.text.value.trim()};
  if (!post.text) return;
  unconfirmed.set(post.id, post);
  submit(post);
  form.reset();
  typedAt = posts.parentNode.scrollTop = 0;
};

connect();
