// Tables: sorting, a filter, and a button for the rows beyond the first few.
for (const holder of document.querySelectorAll(".table")) {
  const body = holder.querySelector("tbody");
  const shown = Number(holder.dataset.shown);
  const isLong = body.rows.length > shown + 2;
  const filter = Object.assign(document.createElement("input"), { type: "search", placeholder: "Filter" });
  const more = Object.assign(document.createElement("button"), { className: "more" });
  let isOpen = !isLong;
  filter.ariaLabel = "Filter the rows";
  if (isLong) holder.prepend(filter), holder.append(more);

  const refresh = () => {
    const words = filter.value.toLowerCase().split(/\s+/);
    let matches = 0;
    for (const row of body.rows) {
      row.words ??= [...row.cells].map((c) => `${c.textContent} ${c.dataset.tip ?? ""}`).join(" ").toLowerCase();
      const isMatch = words.every((word) => row.words.includes(word));
      matches += isMatch;
      row.hidden = !isMatch || (!isOpen && matches > shown);
    }
    const count = matches.toLocaleString("en");
    more.disabled = matches <= shown;
    if (more.disabled) more.textContent = `Matching rows: ${count}`;
    else more.textContent = isOpen ? `Show the first ${shown}` : `Show all ${count} rows`;
  };
  filter.addEventListener("input", refresh);
  more.addEventListener("click", () => {
    isOpen = !isOpen;
    refresh();
    if (!isOpen) holder.scrollIntoView({ block: "nearest" });
  });

  for (const heading of holder.querySelectorAll("th")) {
    heading.addEventListener("click", () => {
      const isRising = heading.ariaSort ? heading.ariaSort === "descending" : heading.matches(".text");
      for (const other of heading.parentNode.cells) other.ariaSort = null;
      heading.ariaSort = isRising ? "ascending" : "descending";
      const compare = (a, b) =>
        a.dataset.v && b.dataset.v
          ? a.dataset.v - b.dataset.v
          : a.textContent.localeCompare(b.textContent, "en", { numeric: true });
      const at = heading.cellIndex;
      const rows = [...body.rows].sort((a, b) => (isRising ? 1 : -1) * compare(a.cells[at], b.cells[at]));
      body.append(...rows);
      refresh();
    });
  }
  refresh();

  // A table that goes on to the right fades out there, so that a cut number is not read as a whole one.
  const pane = holder.querySelector(".scroll");
  const fade = () => pane.classList.toggle("cut", pane.scrollLeft + pane.clientWidth < pane.scrollWidth - 2);
  pane.addEventListener("scroll", fade);
  new ResizeObserver(fade).observe(pane);
}

// Marks can be narrower than a pixel and lie over one another, so the browser's own target is often a neighbour.
// The mark that is meant is the nearest; of several under the pointer, the narrowest; and then the best centred.
function markAt({ target, clientX: x, clientY: y, pointerType }) {
  const area = target.closest?.(".plot, .track, .flame");
  if (!area || !pointerType) return target.closest?.("[data-tip]");
  let best = { mark: null, distance: area.matches(".plot") ? 40 : 4, width: Infinity, offset: 0 };
  for (const mark of area.querySelectorAll("[data-tip]")) {
    let { left, right, top, bottom, width, height } = mark.getBoundingClientRect();
    if (!height) continue;
    const offset = Math.abs(x - (left + right) / 2);
    if (mark.matches(".point")) {
      const level = (name) => bottom - (height * parseFloat(mark.style.getPropertyValue(name))) / 100;
      [left, right, top, bottom] = [left + width / 2, left + width / 2, level("--high"), level("--low")];
    }
    const distance = Math.hypot(Math.max(left - x, x - right, 0), Math.max(top - y, y - bottom, 0));
    const order = distance - best.distance || Math.round(width - best.width) || offset - best.offset;
    if (order < 0) best = { mark, distance, width, offset };
  }
  return best.mark;
}

// The flame graph: selecting a box widens it and the boxes above it. Selecting it again zooms out by one step.
for (const flame of document.querySelectorAll(".flame")) {
  const [out, whole] = flame.previousElementSibling.children;
  const parentOf = (box) => box?.parentNode.closest(".box");
  let current = null;
  const zoomTo = (chosen) => {
    for (const box of flame.querySelectorAll(".zoomed")) box.classList.remove("zoomed");
    for (let box = chosen; box; box = parentOf(box)) box.classList.add("zoomed");
    current = chosen;
    out.disabled = whole.disabled = !parentOf(current);
  };
  flame.addEventListener("click", (event) => {
    const box = markAt(event)?.closest(".box");
    if (box) zoomTo(box === current ? parentOf(box) : box);
  });
  out.addEventListener("click", () => zoomTo(parentOf(current)));
  whole.addEventListener("click", () => zoomTo(null));
  document.addEventListener("keydown", ({ key }) => key === "Escape" && zoomTo(null));
}

// Tips, for a mouse, a finger and a keyboard alike.
const tip = document.getElementById("tip");
function showTip(event) {
  if (event.type === "focusin" && !event.target.matches(":focus-visible")) return;
  const owner = markAt(event);
  document.querySelector(".pointed")?.classList.remove("pointed");
  tip.hidden = !owner;
  if (!owner) return;
  owner.classList.add("pointed");
  tip.textContent = owner.dataset.tip;
  const place = owner.getBoundingClientRect();
  const [x, y] = [event.clientX ?? place.left, event.clientY ?? place.top];
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${Math.max(8, Math.min(x + 12, room))}px`;
  tip.style.top = `${y > tip.offsetHeight + 24 ? y - tip.offsetHeight - 16 : y + 24}px`;
}
for (const type of ["pointermove", "pointerup", "focusin"]) document.addEventListener(type, showTip);
document.addEventListener("scroll", () => (tip.hidden = true));
