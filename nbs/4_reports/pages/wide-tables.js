// A table that is wider than the screen says so. A column that an edge would cut is left blank, since 41.67 cut to 41
// or to 1.67 reads as another number.
for (const box of document.querySelectorAll(".clseg .scroll:has(.numbers)")) {
  const note = Object.assign(document.createElement("p"), {className: "more"});
  box.before(note);
  const rows = [...box.querySelectorAll("tr")];
  const [names, ...columns] = [...rows[0].cells].map((_, n) => rows.map(row => row.cells[n]));

  const isCut = cell => {
    const left = names[0].getBoundingClientRect().right;
    const right = box.getBoundingClientRect().right;
    const text = document.createRange();
    text.selectNodeContents(cell);
    const place = text.getBoundingClientRect();
    const canFit = place.width > 0 && place.width < right - left - 20;
    return canFit && (place.left < left - 0.5 || place.right > right + 0.5);
  };

  const update = () => {
    const cut = columns.map(cells => cells.some(isCut));
    columns.forEach((cells, n) => cells.forEach(cell => cell.classList.toggle("cut", cut[n])));
    const hiddenWidth = box.scrollWidth - box.clientWidth;
    note.hidden = hiddenWidth < 1;
    note.textContent = box.scrollLeft < hiddenWidth - 1 ? "Scroll for more columns →" : "← Scroll back";
  };
  box.onscroll = update;
  new ResizeObserver(update).observe(box);
}
