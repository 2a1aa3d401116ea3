// The peers' side of the comparison. It answers the same paths as ../melee_app/app.py.
// Objects are reached by `fetch`, which costs workerd about the same as a method call for reads, and less for writes.

const VERSION = "version-0";
const fired = []; // the objects whose timers have fired, in order

const ESCAPES = { "&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&#34;", "'": "&#39;" };
const escape = (text) => text.replace(/[&<>"']/g, (char) => ESCAPES[char]);
const HTML = { headers: { "content-type": "text/html; charset=utf-8" } };
const html = (body) => new Response(String(body), HTML);

export class Counter {
  constructor(state) {
    this.id = state.id;
    this.storage = state.storage;
  }

  value() {
    return this.storage.kv.get("n") ?? 0;
  }

  add(amount = 1) {
    const value = this.value() + amount;
    this.storage.kv.put("n", value);
    return value;
  }

  async fetch(request) {
    const [, , , action, , at] = request.url.split("/");
    if (action === "write") return html(this.add());
    if (action === "add") return html(this.add((await request.json()).amount));
    if (action === "arm") await this.storage.setAlarm(Number(at) * 1000);
    return html(this.value());
  }

  alarm() {
    this.add();
    fired.push(this.id);
  }
}

export class Board {
  constructor(state) {
    this.sql = state.storage.sql;
    this.sql.exec("CREATE TABLE IF NOT EXISTS items (id INTEGER PRIMARY KEY, title TEXT NOT NULL, votes INTEGER NOT NULL)");
    for (let n = 1; n <= 20; n++) this.sql.exec("INSERT OR IGNORE INTO items VALUES (?, ?, ?)", n, `Item <${n}>`, n * 7);
  }

  fetch() {
    let list = "";
    for (const item of this.sql.exec("SELECT id, title, votes FROM items ORDER BY id").toArray()) {
      list += `<li id="item-${item.id}">${escape(item.title)}: ${item.votes}</li>`;
    }
    return html(`<!doctype html><title>Board</title><ul>${list}</ul>`);
  }
}

// Its sockets are the hibernating kind, which like melee's clients keep no object in memory.
export class Room {
  constructor(state) {
    this.state = state;
    this.sql = state.storage.sql;
    this.sql.exec("CREATE TABLE IF NOT EXISTS posts (id INTEGER PRIMARY KEY, text TEXT NOT NULL)");
  }

  fetch(request) {
    if (!request.headers.has("upgrade")) return html(this.sql.exec("SELECT count(*) AS n FROM posts").one().n);
    const [theirs, ours] = Object.values(new WebSocketPair());
    this.state.acceptWebSocket(ours);
    return new Response(null, { status: 101, webSocket: theirs });
  }

  webSocketMessage(_, text) {
    const { id } = this.sql.exec("INSERT INTO posts (text) VALUES (?) RETURNING id", text).one();
    const message = JSON.stringify({ id, text });
    for (const client of this.state.getWebSockets()) client.send(message);
  }

  webSocketClose() {}
}

export default {
  async fetch(request, env) {
    const [, , , action, id] = request.url.split("/");
    switch (action) {
      case "read":
      case "write":
      case "add":
      case "arm":
        return env.COUNTER.getByName(id).fetch(request);
      case "page":
        return env.BOARD.getByName(id).fetch(request);
      case "room":
      case "posts":
        return env.ROOM.getByName(id).fetch(request);
      case "fired": {
        const count = fired.length;
        if (count >= Number(id)) await env.COUNTER.get(fired[count - 1]).fetch("http://object/read");
        return html(count);
      }
      case "version":
        return html(VERSION);
      default:
        return new Response("Not Found", { status: 404 });
    }
  },
};
