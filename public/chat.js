// The browser's end of lib/chat.py.

const [posts, here, typing, form] = ["posts", "here", "typing", "say"].map(id => document.getElementById(id));
const me = posts.dataset.person;
const unconfirmed = new Map(JSON.parse(sessionStorage.unconfirmed ?? "[]"));  // our posts that may not be stored, by id
const typists = new Map();  // each person's name, and the time at which they last typed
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
  if (message.post) {
    confirmed(message.post);
    typists.delete(message.post.person);
  }
  if (message.stored) forget(message.stored);  // even if it is too old for the history
  if (message.here) here.textContent = `${message.here.length} here: ${message.here.join(", ")}`;
  if (message.typing && message.person != me) {
    typists.set(message.person, {name: message.typing, at: Date.now()});
    setTimeout(showTypists, 3100);
  }
  showTypists();
}

function confirmed(post) {
  forget(post.id);  // our own copy goes, since the room decides the order
  show(post);
}

function forget(id) {
  if (!unconfirmed.delete(id)) return;
  saveUnconfirmed();
  document.getElementById(`post-${id}`)?.remove();
}

// The page may be loaded anew before the room has a post, as when `melee dev` restarts.
function saveUnconfirmed() {
  sessionStorage.unconfirmed = JSON.stringify([...unconfirmed]);
}

function submit(post) {
  show({...post, who: "Sending…", person: me});
  send(post);
}

// A post that is there already is replaced, which is how the bot's answer grows.
function show({id, who, text, person}) {
  const item = document.getElementById(`post-${id}`) ?? posts.appendChild(document.createElement("li"));
  item.id = `post-${id}`;
  item.className = id.endsWith("-answer") ? "bot" : person == me ? "mine" : "";
  const name = Object.assign(document.createElement("b"), {textContent: who});
  const tag = person?.slice(0, 4);  // tells two people of one name apart. A guest's name has it already
  if (tag && person != me && who != `Guest ${tag}`) name.dataset.tag = tag;
  item.replaceChildren(name, " ", text);  // never as HTML
}

function showTypists() {
  const names = [...typists.values()].filter(({at}) => Date.now() - at < 3000).map(({name}) => name);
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
  saveUnconfirmed();
  submit(post);
  form.reset();
  typedAt = posts.parentNode.scrollTop = 0;
};

connect();
unconfirmed.forEach(submit);
