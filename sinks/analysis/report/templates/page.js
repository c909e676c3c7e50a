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

// The flame graph: selecting a box widens it and the boxes above it, and so selecting one of those zooms out.
for (const flame of document.querySelectorAll(".flame")) {
  flame.addEventListener("click", ({ target }) => {
    if (!target.closest("button")) return;
    for (const box of flame.querySelectorAll(".zoomed")) box.classList.remove("zoomed");
    for (let box = target.closest(".box"); box; box = box.parentNode.closest(".box")) box.classList.add("zoomed");
  });
}

// Tips, for a mouse, a finger and a keyboard alike.
const tip = document.getElementById("tip");
function showTip({ target, clientX, clientY }) {
  const owner = target.closest?.("[data-tip]");
  tip.hidden = !owner;
  if (!owner) return;
  tip.textContent = owner.dataset.tip;
  const place = owner.getBoundingClientRect();
  const [x, y] = [clientX ?? place.left, clientY ?? place.top];
  const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
  tip.style.left = `${Math.max(8, Math.min(x + 12, room))}px`;
  tip.style.top = `${y > tip.offsetHeight + 24 ? y - tip.offsetHeight - 16 : y + 24}px`;
}
for (const type of ["pointermove", "pointerup", "focusin"]) document.addEventListener(type, showTip);
document.addEventListener("scroll", () => (tip.hidden = true));
