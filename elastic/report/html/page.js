const PAPER_WIDTH_PX = 660, LEAST_SWIPE_PX = 30, MOST_NAMES_SHARE = 0.62;
const CONFIG = {
  responsive: true,
  displaylogo: false,
  doubleClick: "reset",
  showTips: false,
  modeBarButtons: [["toImage", "resetScale2d"]],
};
const drawn = [], undrawn = [...document.querySelectorAll(".chart")];

function draw(holder) {
  const chart = JSON.parse(holder.nextElementSibling.textContent);
  Plotly.newPlot(holder, chart.data, chart.layout, CONFIG);
  drawn.push(holder);
  leaveScrolling(holder);
  if (chart.layout.meta) shareZoom(holder);
}

// Charts with the same `meta` are on one clock, and keep one range.
function shareZoom(holder) {
  const range = one => String(one.layout.xaxis.range);
  holder.on("plotly_relayout", () => {
    for (const other of drawn) {
      if (other.layout.meta === holder.layout.meta && range(other) !== range(holder)) {
        // Unlike relayout, update does not call this again.
        Plotly.update(other, {}, {"xaxis.range": [...holder.layout.xaxis.range]});
      }
    }
  });
}

// Plotly would take every touch for a zoom. It gets none, and only a sideways swipe zooms.
function leaveScrolling(holder) {
  let from;
  holder.addEventListener("touchstart", event => {
    event.stopPropagation();
    from = event.touches.length === 1 ? event.touches[0] : null;
  }, {capture: true, passive: true});
  holder.addEventListener("touchend", event => {
    const to = event.changedTouches[0], axis = holder._fullLayout.xaxis;
    const least = from && Math.max(LEAST_SWIPE_PX, 2 * Math.abs(to.clientY - from.clientY));
    if (!from || Math.abs(to.clientX - from.clientX) < least) return;
    const left = holder.querySelector(".nsewdrag").getBoundingClientRect().left;
    const ends = [from.clientX - left, to.clientX - left].sort((a, b) => a - b);
    Plotly.relayout(holder, {"xaxis.range": ends.map(pixel => axis.p2r(pixel))});
  }, {passive: true});
}

// A row's name may take two columns. Both stay in view, if that leaves room for figures.
const names = new ResizeObserver(entries => {
  for (const {target: grid} of entries) {
    const [first, second] = [...grid.querySelectorAll("tbody tr:first-child .name")]
      .map(cell => cell.getBoundingClientRect().width);
    const fits = first + second < MOST_NAMES_SHARE * grid.clientWidth;
    grid.style.setProperty("--first-column", fits ? `${first}px` : "auto");
    showScrolling(grid);
  }
});
for (const grid of document.querySelectorAll(".grid")) {
  names.observe(grid);
  grid.addEventListener("scroll", () => showScrolling(grid), {passive: true});
}

function showScrolling(grid) {
  const hidden = grid.scrollWidth - grid.clientWidth;
  grid.parentElement.classList.toggle("scrolls", hidden > 1);
  grid.parentElement.classList.toggle("has-more", hidden - grid.scrollLeft > 1);
}

for (const button of document.querySelectorAll(".code button")) {
  button.addEventListener("click", () => {
    // Unlike navigator.clipboard, this also works in a page that is served over plain HTTP.
    getSelection().selectAllChildren(button.previousElementSibling);
    document.execCommand("copy");
  });
}

// Plotly draws before it returns, so a page that is printed at once can still catch up.
addEventListener("beforeprint", () => {
  while (undrawn.length) draw(undrawn.shift());
  drawn.forEach(holder => Plotly.update(holder, {}, {width: PAPER_WIDTH_PX}));
});
addEventListener("afterprint", () => {
  drawn.forEach(holder => Plotly.update(holder, {}, {width: null, autosize: true}));
});

// One chart a task, so that the page can be read and scrolled while the rest are drawn.
(async () => {
  while (undrawn.length) {
    draw(undrawn.shift());
    await new Promise(resolve => setTimeout(resolve));
  }
  document.body.dataset.drawn = "";
})();
