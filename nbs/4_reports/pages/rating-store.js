// Keeping and exporting answers. The page may be open in two tabs, and if each saved all that it knew, the older would
// erase the work of the newer. So every answer has a storage key of its own, and a tab reads them all before it acts.
const fields = [...scales, "error"];
const version1 = `clseg/${rows[0].format}/${rows[0].study}/${rows[0].rater}`;  // one JSON object; never written
const version2 = `${version1}/v2/`;
const answers = new Map();  // by "item/field"
const unsaved = new Set();
let blocked = false;
let damaged = false;
let exported = true;

const answer = (row, name) => answers.get(`${row.item}/${name}`);
const rated = row => scales.every(scale => answer(row, scale) !== undefined);

function choices(name) {
  if (name === "error") return [...errors, ""];
  return scales.includes(name) ? [..."0123"] : [];
}

function readVersion1(text) {
  const entries = [];
  try {
    const state = JSON.parse(text);
    entries.push(["at", state.at]);
    for (const [item, given] of Object.entries(state.answers))
      for (const [name, value] of Object.entries(given ?? {})) entries.push([`${item}/${name}`, String(value)]);
  } catch {
    damaged = true;
  }
  return entries;
}

function read() {
  let stored = {};
  try {
    stored = {...localStorage};
  } catch {
    blocked = true;
  }
  const entries = version1 in stored ? readVersion1(stored[version1]) : [];
  for (const [key, value] of Object.entries(stored))
    if (key.startsWith(version2)) entries.push([key.slice(version2.length), value]);

  const found = new Map();
  let place = 0;
  for (const [key, value] of entries) {
    if (key === "at") place = parseInt(value) || 0;
    else if (choices(key.split("/").pop()).includes(value)) found.set(key, value);
    else damaged = true;
  }
  return {found, place: Math.max(0, Math.min(rows.length - 1, place))};
}

function write(key, value) {
  try {
    localStorage.setItem(version2 + key, value);
    return true;
  } catch {
    return false;
  }
}

function keep(key, value) {
  answers.set(key, value);
  if (write(key, value)) unsaved.delete(key);
  else unsaved.add(key);
}

// Take in other tabs' answers, and store again any that the browser refused or dropped.
function merge() {
  const {found} = read();
  for (const [key, value] of found) if (!unsaved.has(key)) answers.set(key, value);
  for (const [key, value] of answers) if (found.get(key) !== value) keep(key, value);
}

function exportSheet() {
  const left = rows.filter(row => !rated(row)).length;
  const question = `${left} of ${rows.length} endings are not fully rated, and an unfinished sheet cannot be scored.`;
  if (left && !confirm(`${question} Export it anyway, as a backup?`)) return;
  const cell = text => `"${String(text).replace(/^[=+\-@]/, "'$&").replaceAll('"', '""')}"`;
  const names = [...columns, ...fields];
  const table = [names, ...rows.map(row => names.map(name => answer(row, name) ?? row[name] ?? ""))];
  const text = "\ufeff" + table.map(line => line.map(cell).join(",") + "\r\n").join("");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], {type: "text/csv"}));
  link.download = `${rows[0].rater}-ratings.csv`;
  link.click();
  exported = true;
}

addEventListener("beforeunload", event => {
  if (unsaved.size && !exported) event.preventDefault();
});
