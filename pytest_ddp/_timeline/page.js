"use strict";
// Only the lines in view are drawn, so the size of a timeline hardly matters. Text from the test
// goes into the page through textContent alone.

const ROW = 50, HEAD = 30, NARROWEST = 170, WIDEST = 380;
// Shorter waits, in milliseconds, are shown only for the selected event.
const LONG_WAIT = 20;

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const view = byId("view");
const rows = data.rows.map(([cells, missing], number) => {
  const row = { number, missing };
  row.cells = cells.map(([rank, description, meeting, at, waited, marked, note]) => (
    { ...data.descriptions[description], row, rank, meeting, at, waited, marked, note }
  ));
  row.marked = row.cells.some((cell) => cell.marked);
  return row;
});
const folds = data.folds.map(([start, length, times]) => ({ start, length, times, open: false }));
// A forced race is marked with the failure that it led to, and comes before it.
const firstMarked = rows.find((row) => row.marked) ?? rows.at(-1);
let lines = [], lane = NARROWEST, selected = null;

function element(tag, className, text) {
  const made = document.createElement(tag);
  made.className = className;
  if (text !== undefined) made.textContent = text;
  return made;
}

function duration(ms) {
  return ms >= 1000 ? `${(ms / 1000).toFixed(1)} s` : `${ms >= 10 ? Math.round(ms) : ms} ms`;
}

function nameRanks(ranks) {
  return `${ranks.length > 1 ? "ranks" : "rank"} ${ranks.join(", ")}`;
}

// List what each line shows. A closed fold shows only its last lap.
function listLines() {
  lines = data.dropped ? [{ notice: `${data.dropped} earlier calls were not kept` }] : [];
  let next = 0;
  const add = (end, repeated) => {
    while (next < end) lines.push({ row: rows[next++], repeated });
  };
  for (const fold of folds) {
    add(fold.start, false);
    lines.push({ fold });
    if (!fold.open) next += fold.length * (fold.times - 1);
    add(fold.start + fold.length * fold.times, true);
  }
  add(rows.length, false);
  byId("rows").style.height = `${lines.length * ROW + ROW}px`;
}

function drawLanes() {
  lane = Math.max(NARROWEST, Math.min(WIDEST, Math.floor(view.clientWidth / data.ranks)));
  view.style.setProperty("--lane", `${lane}px`);
  view.style.setProperty("--row", `${ROW}px`);
  const marked = new Set(rows.filter((row) => row.marked).flatMap(markedRanks));
  byId("lanes").replaceChildren(...Array.from({ length: data.ranks }, (_, rank) => (
    element("div", marked.has(rank) ? "marked" : "", `rank ${rank}`)
  )));
  byId("lanes").style.width = byId("rows").style.width = `${lane * data.ranks}px`;
}

function markedRanks(row) {
  return [...row.cells.filter((cell) => cell.marked).map((cell) => cell.rank), ...row.missing];
}

function draw() {
  const first = Math.max(0, Math.floor(view.scrollTop / ROW) - 2);
  const shown = lines.slice(first, first + Math.ceil(view.clientHeight / ROW) + 4);
  byId("rows").replaceChildren(...shown.map((line, offset) => {
    const drawn = line.row ? drawRow(line) : drawNotice(line);
    drawn.style.top = `${(first + offset) * ROW}px`;
    return drawn;
  }));
}

function drawNotice({ fold, notice }) {
  const drawn = element("div", fold ? "row repeated" : "row");
  if (!fold) {
    drawn.append(element("span", "notice", notice));
    return drawn;
  }
  const what = fold.length === 1 ? "The next row comes" : `The next ${fold.length} rows come`;
  const action = fold.open ? "Show only the last time" : "Show all";
  const button = element("button", "notice", `${what} ${fold.times} times. ${action}`);
  button.onclick = () => {
    fold.open = !fold.open;
    listLines();
    draw();
  };
  drawn.append(button);
  return drawn;
}

function drawRow({ row, repeated }) {
  const drawn = element("div", `row${row.marked ? " marked" : ""}${repeated ? " repeated" : ""}`);
  const ranks = [...row.cells.map((cell) => cell.rank), ...row.missing];
  if (row.cells[0].meeting && ranks.length > 1) {
    const join = element("div", `join ${row.cells[0].kind}${row.missing.length ? " broken" : ""}`);
    join.style.left = `${(Math.min(...ranks) + 0.5) * lane}px`;
    join.style.width = `${(Math.max(...ranks) - Math.min(...ranks)) * lane}px`;
    const sender = row.cells.find((cell) => cell.kind === "send");
    if (sender && !row.missing.length) {
      join.classList.add(sender.rank === Math.min(...ranks) ? "rightwards" : "leftwards");
    }
    drawn.append(join);
  }
  drawn.append(...row.cells.map(drawCell), ...row.missing.map((rank) => drawMissing(row, rank)));
  return drawn;
}

function drawCell(cell) {
  const drawn = element("button", `cell ${cell.kind}`);
  drawn.classList.toggle("marked", Boolean(cell.marked));
  drawn.classList.toggle("selected", cell === selected);
  const meetsSelected = cell.meeting > 0 && cell.meeting === selected?.meeting;
  drawn.classList.toggle("partner", meetsSelected && cell.row !== selected.row);
  const under = element("span", "under");
  const remark = remarkOn(cell);
  if (remark) under.append(element("b", "", `${remark} `));
  const tensors = cell.facts.find(([name]) => name === "tensors")?.[1];
  under.append([cell.place, tensors].filter(Boolean).join("  \u00b7  "));
  drawn.append(element("span", "", labelOf(cell)), under);
  drawn.title = labelOf(cell);
  drawn.tabIndex = -1;
  drawn.style.left = `${cell.rank * lane}px`;
  drawn.onclick = () => select(cell);
  return drawn;
}

function drawMissing(row, rank) {
  const drawn = element("div", "cell missing");
  const wanted = { send: "recv", recv: "send" }[row.cells[0].kind];
  drawn.append(
    element("span", "", wanted ? `no matching ${wanted}` : "never makes this call"),
    element("span", "under", `needed by ${nameRanks(row.cells.map((cell) => cell.rank))}`),
  );
  drawn.style.left = `${rank * lane}px`;
  return drawn;
}

function labelOf(cell) {
  return cell.kind === "step" ? `${cell.label} ${cell.note}` : cell.label;
}

function remarkOn(cell) {
  if (cell.row.missing.length) return "never completes";
  if (cell.kind === "file" && cell.note) return "forced order";
  if (cell.note.startsWith("raised")) return "raised";
  return cell.waited >= LONG_WAIT ? `waited ${duration(cell.waited)}` : "";
}

function select(cell) {
  selected = cell;
  const facts = [
    ["your line", [cell.place, cell.source].filter(Boolean).join("\n")],
    ...cell.facts.filter(([name]) => name !== "stack"),
    ["never matched by", cell.row.missing.length ? nameRanks(cell.row.missing) : ""],
    ["note", cell.kind === "step" ? "" : cell.note],
    ["time", cell.at === null ? "" : `${duration(cell.at)} after the first event`],
    ["waited", cell.waited ? duration(cell.waited) : ""],
    ...cell.facts.filter(([name]) => name === "stack"),
  ].filter(([, value]) => value);
  const list = element("dl", "");
  list.append(...facts.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]));
  byId("selected").replaceChildren(element("h2", "", `rank ${cell.rank}: ${labelOf(cell)}`), list);
  view.focus({ preventScroll: true });
  draw();
}

// Scroll so that the cell is in view; with `centered`, a little below the middle.
function reveal(cell, centered) {
  const top = lines.findIndex((line) => line.row === cell.row) * ROW, left = cell.rank * lane;
  const height = view.clientHeight - HEAD, width = view.clientWidth;
  if (centered) {
    view.scrollTo(left - (width - lane) / 2, top - height * 0.55);
  } else {
    view.scrollTo(
      Math.min(left, Math.max(view.scrollLeft, left + lane - width)),
      Math.min(top, Math.max(view.scrollTop, top + ROW - height)),
    );
  }
  select(cell);
}

// Of many marked ranks, go to the one whose event is the rarest, or beside one that is missing.
function goToMark() {
  const cells = firstMarked.marked ? firstMarked.cells.filter((one) => one.marked) : firstMarked.cells;
  const shape = (cell) => JSON.stringify([cell.label, cell.facts]);
  const count = (cell) => cells.filter((other) => shape(other) === shape(cell)).length;
  const distance = (cell) => Math.abs(cell.rank - (firstMarked.missing[0] ?? cell.rank));
  reveal([...cells].sort((a, b) => distance(a) - distance(b) || count(a) - count(b))[0], true);
}

function neighbour(key) {
  const step = key === "ArrowUp" || key === "ArrowLeft" ? -1 : 1;
  if (key === "ArrowLeft" || key === "ArrowRight") {
    const cells = [...selected.row.cells].sort((a, b) => a.rank - b.rank);
    return cells[cells.indexOf(selected) + step];
  }
  for (let at = lines.findIndex((line) => line.row === selected.row) + step; lines[at]; at += step) {
    const found = lines[at].row?.cells.find((cell) => cell.rank === selected.rank);
    if (found) return found;
  }
  return undefined;
}

document.title = `${data.test}: timeline`;
for (const name of ["test", "headline", "report"]) byId(name).textContent = data[name];
view.onscroll = draw;
view.onkeydown = (event) => {
  if (!selected || !event.key.startsWith("Arrow")) return;
  event.preventDefault();
  const next = neighbour(event.key);
  if (next) reveal(next, false);
};
window.onresize = () => {
  drawLanes();
  draw();
};
byId("to-start").onclick = () => view.scrollTo(0, 0);
listLines();
drawLanes();
if (firstMarked) {
  byId("to-mark").onclick = goToMark;
  goToMark();
}
