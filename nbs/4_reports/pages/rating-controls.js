// Keys and taps. Raters type without looking, so a key only fills a gap, and the cursor goes to the next one by itself.
// To replace an answer, the rater clicks, or first moves to it with ↑ or ↓.
const $ = id => document.getElementById(id);
let at = read().place;  // the ending that is shown
let cursor = 0;  // an index of `fields`, or -1 after the last ending
let unlocked = null;  // the one field whose answer a key may replace
let hint = "";
const given = name => answer(rows[at], name);

function warning() {
  if (blocked || unsaved.size) return "This browser cannot keep your progress. Export before you close it.";
  return damaged ? "Some stored progress is damaged and was left out. U finds the endings that lack a rating." : "";
}

function show() {
  $("context").textContent = rows[at].context;
  $("ending").textContent = rows[at].ending;
  $("ending").classList.toggle("long", $("ending").offsetHeight > innerHeight / 4);
  $("progress").textContent = `Ending ${at + 1} of ${rows.length}; ${rows.filter(rated).length} rated`;
  $("hint").textContent = cursor < 0 ? "That was the last ending. U finds any unrated one, and E exports." : hint;
  $("done").hidden = !rows.every(rated);
  $("warning").textContent = warning();
  document.querySelectorAll(".row").forEach((line, n) => line.classList.toggle("current", n === cursor));
  for (const button of document.querySelectorAll("[data-field]"))
    button.setAttribute("aria-pressed", given(button.dataset.field) === button.value);
}

// Bring the cursor's line between the ending, which sticks to the top, and the bar at the bottom.
function followCursor() {
  const line = document.querySelector(".current");
  if (!line) return;
  const top = $("ending").classList.contains("long") ? 0 : $("ending").offsetHeight;
  line.style.scrollMargin = `${top}px 0 ${$("bar").offsetHeight}px`;
  line.scrollIntoView({block: "nearest"});
}

function seekGap(from) {
  const gaps = [...scales.keys()].filter(n => given(scales[n]) === undefined);
  cursor = gaps.find(n => n >= from) ?? gaps[0] ?? scales.length;
  unlocked = null;
}

function go(to) {
  at = Math.max(0, Math.min(rows.length - 1, to));
  write("at", at);
  seekGap(0);
  if (to >= rows.length) cursor = -1;
}

function goOnIfRated() {
  if (rated(rows[at])) return go(at + 1);
  seekGap(0);
  hint = `Rate ${fields[cursor]} first, or skip this ending with →.`;
}

function moveCursor(step) {
  const from = cursor < 0 ? fields.length : cursor;
  cursor = Math.max(0, Math.min(scales.length, from + step));
  unlocked = fields[cursor];
}

function choose(name, value) {
  keep(`${rows[at].item}/${name}`, value);
  exported = false;
  seekGap(fields.indexOf(name));
  if (name === "error") unlocked = name;
}

function type(name, value) {
  const isFree = given(name) === undefined || name === unlocked;
  if (cursor >= 0 && choices(name).includes(value) && isFree) choose(name, value);
  else hint = "To change an answer, click the new one, or first move to its line with ↑ or ↓.";
}

function catchUp() {
  const shown = () => JSON.stringify(fields.map(given));
  const before = shown();
  merge();
  if (shown() !== before && cursor >= 0) seekGap(0);
  show();
}

// A new ending is read from the top of its story. Otherwise the view follows keys, and stays still under a finger.
function act(action, byKey) {
  const before = at;
  hint = "";
  catchUp();
  action();
  show();
  if (at !== before) $("story").scrollIntoView();
  else if (byKey) followCursor();
}

const actions = {
  Enter: goOnIfRated,
  ArrowRight: () => go(at + 1),
  ArrowLeft: () => go(at - 1),
  ArrowDown: () => moveCursor(1),
  ArrowUp: () => moveCursor(-1),
  start: () => $("instructions").removeAttribute("open"),
  u: () => rows.every(rated) || go(rows.findIndex(row => !rated(row))),
  n: () => type("error", ""),
  e: exportSheet,
};
for (const tag of errors) actions[tag[0]] = () => type("error", tag);
for (const level of "0123") actions[level] = () => type(fields[cursor], level);

document.addEventListener("keydown", event => {
  const action = actions[event.key] ?? actions[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  const held = event.repeat && !event.key.startsWith("Arrow");
  if (event.key === "Enter" && event.target.dataset?.key && !held) return;  // presses Back, Export and the like
  event.preventDefault();
  if (held) return;
  document.activeElement?.blur();
  act(action, true);
});

// The first tap of two may move the page, so the second could land on anything. A double tap counts once.
let lastTap = null;
document.addEventListener("click", event => {
  if (!event.detail) return;  // pressed by a key
  const isSoon = lastTap && event.timeStamp - lastTap.timeStamp < 500;
  const isNear = lastTap && Math.hypot(event.clientX - lastTap.clientX, event.clientY - lastTap.clientY) < 24;
  if (isSoon && isNear && !lastTap.target.dataset.field) {
    event.preventDefault();
    event.stopPropagation();
  } else {
    lastTap = event;
  }
}, {capture: true});

for (const button of document.querySelectorAll("button")) {
  const action = actions[button.dataset.key] ?? (() => choose(button.dataset.field, button.value));
  button.onclick = event => {
    act(action, false);
    if (event.detail) button.blur();
  };
}

for (const name of ["storage", "focus", "pageshow", "resize"]) addEventListener(name, catchUp);
merge();
seekGap(0);
show();
$("instructions").open = !answers.size;
