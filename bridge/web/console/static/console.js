// Comforts only: every page and action works without this script.
"use strict";

const REFRESH_EVERY = 3000;
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const root = document.documentElement;
root.dataset.theme = localStorage.theme ?? "";
root.classList.add("scripted");

function dress(within) {
  for (const time of all("time", within)) {
    const moment = new Date(time.dateTime);
    const isToday = moment.toDateString() === new Date().toDateString();
    time.title = time.textContent;
    time.textContent = isToday ? moment.toLocaleTimeString("sv") : moment.toLocaleString("sv");
  }
  countTicks();
}

function countTicks() {
  const ticked = all("[name=id]:checked").length;
  for (const button of all("[data-needs-ticks]")) button.disabled = !ticked;
  if (one("#ticked")) one("#ticked").textContent = `${ticked} selected`;
}

// Puts a fresh copy in place of the content, keeping the focus, the ticks, the typing and the picture's scroll.
function swap(fresh) {
  const old = one("main");
  const nameOf = (element) => element.id || element.ariaLabel?.replace(/^(Pause|Resume) /, "") || element.getAttribute("href");
  const alike = (element) => all("a, button, input, [tabindex]", one("main")).filter((other) => nameOf(other) === nameOf(element));
  const focused = old.contains(document.activeElement) && document.activeElement;
  const position = focused && alike(focused).indexOf(focused);
  const ticked = all("[name=id]:checked").map((box) => box.value);
  const typed = one("#q")?.value;
  const { scrollLeft, scrollTop } = one("#picture") ?? {};
  old.replaceWith(fresh);
  for (const box of all("[name=id]")) box.checked = ticked.includes(box.value);
  if (typed !== undefined && one("#q")) one("#q").value = typed;
  one("#picture")?.scrollTo(scrollLeft, scrollTop);
  if (focused) alike(focused)[position]?.focus({ preventScroll: true });
  dress(fresh);
}

let pointerIsDown = false;
let freshAt = new Date();

async function refresh() {
  const { next } = one("main").dataset;
  const isBusy = () => pointerIsDown || !getSelection().isCollapsed || document.activeElement.matches("select");
  try {
    if (next || !(document.hidden || isBusy())) {
      const answer = await fetch(next ?? location.href, { headers: { "X-Refresh": "1" }, signal: AbortSignal.timeout(15000) });
      if (answer.redirected) return location.reload();
      const page = new DOMParser().parseFromString(await answer.text(), "text/html");
      if (!answer.ok) throw new Error(one("#reason", page)?.textContent ?? `the server answered ${answer.status}`);
      if (next || !isBusy()) swap(one("main", page));
      document.title = page.title;
      freshAt = new Date();
      one("#stale").hidden = true;
    }
  } catch (error) {
    const reason = error.constructor === Error ? error.message : "the server does not answer";
    one("#stale").textContent = `This page is from ${freshAt.toLocaleTimeString("sv")} and may be out of date: ${reason}`;
    one("#stale").hidden = false;
  }
  plan();
}

// data-live pages keep themselves fresh; data-next is where an unfinished search or count goes on.
function plan() {
  const { live, next, pause } = one("main").dataset;
  if (next && one("#stale").hidden) setTimeout(refresh, pause === undefined ? 0 : 400);
  else if (next || live !== undefined) setTimeout(refresh, REFRESH_EVERY);
}

addEventListener("pointerdown", () => (pointerIsDown = true));
for (const name of ["pointerup", "pointercancel", "contextmenu"]) addEventListener(name, () => (pointerIsDown = false));

addEventListener("change", ({ target }) => {
  if (target.id === "every") for (const box of all("[name=id]:enabled")) box.checked = target.checked;
  countTicks();
});

addEventListener("click", ({ target }) => {
  if (!target.closest("#theme")) return;
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
});

addEventListener("keydown", (event) => {
  if (event.key === "/" && one("#q") && !event.target.matches("input[type=search], textarea")) {
    event.preventDefault();
    one("#q").focus();
  }
});

addEventListener("DOMContentLoaded", () => {
  if (one("#login") && location.hash) {
    // The demo's link. A fragment reaches no server and no log.
    one("#token").value = location.hash.slice(1);
    history.replaceState(null, "", location.pathname);
    one("#login").submit();
  }
  dress(document);
  plan();
});
