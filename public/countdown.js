// <count-down seconds="30"> counts down to 0. It is given a length of time, since a browser's clock may be wrong.
customElements.define("count-down", class extends HTMLElement {
  static observedAttributes = ["seconds"];

  attributeChangedCallback(name, old, seconds) {
    this.end = Math.min(this.end ?? Infinity, Date.now() + seconds * 1000);  // a live page's update may be an old one
  }

  connectedCallback() {
    this.timer = setInterval(() => this.textContent = Math.max(0, Math.ceil((this.end - Date.now()) / 1000)), 200);
  }

  disconnectedCallback() {
    clearInterval(this.timer);
  }
});
