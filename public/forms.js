// The server counts a form once however often it is sent. These are the two things that only the browser can know.

// A page that is shown again by Back has a new form, even if it is filled in as before.
addEventListener("pageshow", () => {
  for (const field of document.querySelectorAll("[data-once]")) field.value = Math.random();
});

// By the second click of a double click, another button may have taken the first one's place, even on a new page.
// Not every touch screen counts its taps, so a button that removes something also looks at the time and the place.
addEventListener("click", event => {
  if (event.detail > 1 && event.target.closest("a, button")) return event.preventDefault();
  if (!event.detail || !event.target.closest(".remove")) return;  // a key press has no count
  const [at, x, y] = JSON.parse(sessionStorage.removed ?? "[0, 0, 0]");
  if (Date.now() - at < 500 && Math.hypot(event.x - x, event.y - y) < 15) event.preventDefault();
  else sessionStorage.removed = JSON.stringify([Date.now(), event.x, event.y]);
});
