// Search, filter and sort the stories. Each is [id, context, gold, endings], with a [text, fit, fault] for each system.
const root = document.getElementById("lookup");
const input = root.querySelector("input");
const [select, filter] = root.querySelectorAll("select");
const list = root.querySelector(".stories");
const more = root.querySelector("button");
let found = [];

// Phones type curly quotes and long dashes, and few people type accents.
const fold = text => text
  .replace(/[‘’ʼ`´]/g, "'")
  .replace(/[“”„]/g, '"')
  .replace(/\p{Dash}+/gu, "-")
  .normalize("NFKD")
  .replace(/[\u0300-\u036f]/g, "")
  .toLowerCase();

const searchable = stories.map(([id, context, gold, endings]) =>
  fold([id, context, gold, ...endings.map(([text]) => text)].join(" ")));

function add(parent, tag, textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), {textContent}));
}

function drawTen() {
  const drawn = list.children.length;
  for (const [id, context, gold, endings] of found.slice(drawn, drawn + 10)) {
    const card = add(list, "article");
    add(add(card, "p", context + " "), "small", id);
    const table = add(card, "table");
    table.className = "prose";
    const lines = endings.map((ending, n) => [systems[n], ...ending]).sort((a, b) => b[2] - a[2]);
    for (const [name, text, fit, fault] of gold ? [["gold", gold], ...lines] : lines) {
      const line = add(table, "tr");
      for (const cell of [name, text, fit ?? ""]) add(line, "td", cell);
      if (fault) add(add(line.lastChild, "div"), "small", fault);
    }
  }
  more.hidden = list.children.length >= found.length;
}

let searched = null;
function search() {
  const wanted = JSON.stringify([input.value, select.value, filter.value]);
  if (wanted === searched) return;
  searched = wanted;
  const words = fold(input.value).split(/\s+/);
  found = stories.filter((story, n) => words.every(word => searchable[n].includes(word)));
  if (filter.value) {
    const [system, fault] = filter.value.split(" ");
    found = found.filter(story => story[3][system][2] === fault);
  }
  if (select.value) {
    const [system, sign, other] = select.value.split(" ");
    const fit = (story, index) => story[3][index][1];
    const rank = story => sign * (fit(story, system) - (other ? fit(story, other) : 0));
    found = found.filter(story => fit(story, system) !== null).sort((a, b) => rank(a) - rank(b));
  }
  root.querySelector("[role=status]").textContent = `${found.length} of ${stories.length} stories`;
  list.replaceChildren();
  drawTen();
}

input.oninput = search;
select.onchange = filter.onchange = search;
more.onclick = drawTen;
addEventListener("pageshow", () => setTimeout(search));  // after Back, the browser refills the box without an event
search();
