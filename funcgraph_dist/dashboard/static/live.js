// Keeps a page current by fetching it again and swapping in its [data-live] parts. Pages work without this.
// A part whose data-live has a value holds a form, and is swapped only when that value changes, so typing survives.

const main = document.querySelector("main");
let isPressing = false; // a click is lost if its target is swapped between press and release
addEventListener("pointerdown", () => (isPressing = true));
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => (isPressing = false));

addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

function swap(part, fresh) {
  if (part.dataset.live && part.dataset.live === fresh.dataset.live) return;
  const selection = getSelection();
  if (isPressing || (!selection.isCollapsed && selection.containsNode(part, true))) return;
  for (const open of part.querySelectorAll("details[open][id]")) {
    fresh.ownerDocument.getElementById(open.id)?.setAttribute("open", "");
  }
  if (part.isEqualNode(fresh)) return;
  const focused = part.contains(document.activeElement) && document.activeElement.closest("details")?.id;
  part.replaceWith(fresh);
  if (focused) document.getElementById(focused)?.querySelector("summary").focus({ preventScroll: true });
}

async function refresh() {
  const response = await fetch(location.href);
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const part of document.querySelectorAll("[data-live]")) swap(part, page.getElementById(part.id));
  // A page that has stopped changing still gets slow refreshes, in case this swap had to be put off.
  main.dataset.refresh = page.querySelector("main").dataset.refresh || 10000;
}

async function keepFresh() {
  const stale = document.getElementById("stale");
  let took = 0;
  while (main.dataset.refresh) {
    // A large run is asked for less often, so that an open tab never keeps the server busy.
    await new Promise((wake) => setTimeout(wake, Math.max(main.dataset.refresh, 4 * took)));
    if (document.hidden) continue;
    const began = performance.now();
    try {
      await refresh();
      stale.hidden = true;
    } catch (error) {
      stale.textContent = `Not updating: ${error.message}`;
      stale.hidden = false;
    }
    took = Math.min(performance.now() - began, 5000);
  }
}

keepFresh();
