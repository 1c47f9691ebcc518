"use strict";
// Everything on the page is drawn from `moments[chosen.moment]`, the moments before it, and the facts that it knows.
const content = JSON.parse(document.getElementById("content").textContent);
const { labels, moments, lanes, words, groups, cited, threshold, isProbability, isScreening, condition } = content;
const facts = content.runs.flatMap(([at, time, own]) => own.map(([named, value, unread]) => {
  const [name, unit, lane] = content.names[named];
  const title = lane === "Notes" && !/note|summary|report|letter/i.test(name) ? `${name} note` : name;
  return { at, time, name: title, unit, lane, value, isLeftOut: unread === true, cuts: Array.isArray(unread) ? unread : [], flags: [] };
}));
facts.forEach((fact, id) => { fact.id = id; });
const flags = content.flags.map(([id, start, stop, sign]) => ({ fact: facts[id], start, stop, sign }));
for (const flag of flags) flag.fact.flags.push(flag);

const HOUR = 3600e3, DAY = 24 * HOUR, ENTRIES_PER_STEP = 150, LABELS_PER_STEP = 10, FLAGS_SHOWN = 3, LETTERS_QUOTED = 400;
const chosen = { moment: moments.length - 1, label: null, moreLabels: 0, entries: ENTRIES_PER_STEP };
const byId = (id) => document.getElementById(id);

// Chart text is only ever appended as a text node.
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => filled(document.createElementNS(byId("timeline").namespaceURI, tag), attributes, children);
function fill(id, ...children) {
  byId(id).replaceChildren();
  filled(byId(id), {}, children);
}
function grouped(items, keyOf) {
  const byKey = new Map();
  for (const item of items) (byKey.get(keyOf(item)) ?? byKey.set(keyOf(item), []).get(keyOf(item))).push(item);
  return byKey;
}
function show(id, isShown) {
  if (byId(id)) byId(id).hidden = !isShown;
}
function button(attributes, onclick, ...children) {
  return Object.assign(html("button", { type: "button", ...attributes }, children), { onclick });
}

// Times are the hospital's own, so they are never moved to the reader's zone.
const day = (at) => new Date(at).toUTCString().slice(5, 16).replace(/^0/, "");
const clock = (at) => new Date(at).toISOString().slice(11, 16);
const stamp = (at) => `${day(at)} ${clock(at)}`;
const recorded = (at) => (at % DAY ? stamp(at) : day(at)); // a record with no time of day is stored at midnight
const counted = (count, one, many) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const unit = isProbability ? "%" : "", measure = isScreening ? "Screening score" : isProbability ? "Probability" : "Score";

// A figure is a whole number of its last decimal place, so that the figures on the page add up exactly.
const digits = (amount, { decimals }) => (amount / 10 ** decimals).toFixed(decimals);
function figure(amount, scores) {
  const whole = 100 * 10 ** scores.decimals;
  if (amount <= 0) return `<${digits(1, scores)}${unit}`;
  return amount >= whole ? `>${digits(whole - 1, scores)}${unit}` : digits(amount, scores) + unit;
}

function currentView() {
  const moment = moments[chosen.moment], hidden = new Set(moment.hidden);
  const scores = moment.unscored ? null : moments[chosen.moment - (moment.keepsScore ? 1 : 0)];
  const label = scores && (chosen.label ?? scores.listed[0]), explained = scores?.reasons[label];
  const reasons = (explained?.rows ?? []).map(([sign, points, source, detail, first, group, start, stop]) => (
    { sign, points, source: words[source], detail: words[detail], fact: facts[cited[first]], group: groups[group] ?? [], start, stop }
  ));
  for (const fact of facts) fact.isUnread = fact.isLeftOut || (scores !== null && fact.id >= scores.known);
  const knows = (fact) => fact.id < moment.known && !hidden.has(fact.id);
  const raising = reasons.filter((reason) => reason.sign > 0), named = new Set(reasons.map((reason) => reason.fact));
  const isRecent = (fact) => fact.at === null || moment.since === null || fact.at >= moment.since;
  const listed = facts.filter((fact) => knows(fact) && (isRecent(fact) || named.has(fact) || fact.flags.length));
  return {
    moment, scores, label, explained, reasons, raising, listed, isRecent,
    lit: new Set(raising.flatMap((reason) => reason.group)),
    flags: flags.filter((flag) => knows(flag.fact)).sort((a, b) => b.fact.id - a.fact.id),
  };
}

const isNote = (fact) => fact.lane === "Notes";
const lettersOf = (fact) => (fact.letters ??= Array.from(fact.value)); // offsets count code points
const tag = (text) => ["\u00a0", html("span", { class: "tag" }, text)];
const signName = (sign) => ({ "case code": "a diagnosis code", "positive screen": "a positive screen" })[sign] ?? condition.statement;
const signTag = (sign) => signName(sign).replace(/^an? /, "");
const inWords = (fact) => fact.name + (fact.value && `: ${fact.value}${fact.unit ? ` ${fact.unit}` : ""}`);

// Part of a note as it was written, with what the model did not read, any sign and the `passages` marked.
function noteText(fact, start, stop, passages) {
  const signs = fact.flags.filter((flag) => flag.sign).map((flag) => [flag.start, flag.stop]);
  const edges = [...new Set([start, stop, ...[...fact.cuts, ...signs, ...passages].flat()])].filter((edge) => edge >= start && edge <= stop).sort((a, b) => a - b);
  return edges.slice(1).map((last, place) => {
    const first = edges[place], text = lettersOf(fact).slice(first, last).join("");
    const within = (spans) => spans.some(([from, to]) => from <= first && last <= to);
    if (!text.trim()) return text;
    const [, before, inner, after] = text.match(/^(\s*)(.*\S)(\s*)$/s);
    if (within(signs)) {
      const isUnread = fact.isUnread || within(fact.cuts);
      return [before, html("span", { class: isUnread ? "sign unread" : "sign" }, inner), tag(signTag(null) + (isUnread ? ", not read" : "")), after];
    }
    if (within(fact.cuts)) return [before, html("span", { class: "unread" }, inner), tag("not read"), after];
    return within(passages) ? html("mark", {}, text) : text;
  });
}

// An ellipsis shows that the note has more to it.
function excerpt(fact, start, stop, shown) {
  const letters = lettersOf(fact), hasText = (part) => part.join("").trim() !== "";
  return [hasText(letters.slice(0, start)) ? "… " : "", shown, hasText(letters.slice(stop)) ? " …" : ""];
}

function goTo(fact) {
  while (!byId(`fact-${fact.id}`) && !byId("more-entries").hidden) choose({ entries: chosen.entries + ENTRIES_PER_STEP });
  const entry = byId(`fact-${fact.id}`).closest(".entry");
  entry.focus({ preventScroll: true });
  (entry.querySelector(".sign, mark") ?? entry).scrollIntoView({ block: "nearest" });
}
const linkTo = (fact, id, text) => button({ class: "link", id }, () => goTo(fact), text);

function flagList(some, prefix) {
  const items = some.slice(0, FLAGS_SHOWN).map(({ fact, start, stop }, place) => {
    const where = (isNote(fact) ? fact.name : fact.lane) + (fact.time === null ? "" : `, ${day(fact.time)}`);
    let what = isNote(fact) ? "" : inWords(fact);
    if (start !== null) what = html("q", {}, lettersOf(fact).slice(start, stop).slice(0, LETTERS_QUOTED).join(""), stop - start > LETTERS_QUOTED ? " …" : "");
    return html("li", {}, linkTo(fact, `${prefix}-${place}`, where), what && ": ", what);
  });
  return some.length > FLAGS_SHOWN ? [...items, html("li", {}, `and ${some.length - FLAGS_SHOWN} more, marked in the chart`)] : items;
}

function drawRecord(view) {
  if (!condition) return;
  const signs = view.flags.filter((flag) => flag.sign), others = view.flags.filter((flag) => !flag.sign);
  const kinds = [...new Set(signs.map((flag) => signName(flag.sign)))].sort((a, b) => (b === condition.statement) - (a === condition.statement));
  const heading = signs.length ? `The chart records ${condition.name}: ${new Intl.ListFormat("en").format(kinds)}` : "";
  fill("record-heading", heading);
  fill("running-record", heading);
  // The latest of each kind comes first, so that a few codes cannot push the patient's own words out of the box.
  const leaders = kinds.map((kind) => signs.find((flag) => signName(flag.sign) === kind));
  fill("signs", flagList([...new Set([...leaders, ...signs])], "sign"));
  fill("withheld-list", flagList(others, "withheld"));
  show("record", signs.length > 0);
  show("withheld", others.length > 0);
}

function drawVerdict({ scores, flags: known }) {
  const limit = threshold === null ? "" : threshold.toFixed(scores.decimals) + unit;
  const side = threshold === null ? "The model has no threshold." : `${scores.isAbove ? "At or above" : "Below"} the threshold of ${limit}`;
  fill("verdict", html("p", {}, `${measure} `, html("b", {}, figure(scores.figures[0], scores)), isProbability ? "" : " of 100"), html("p", {}, side));
  const hasSign = known.some((flag) => flag.sign); // whose own box says what to do
  show("if-above", scores.isAbove === true && !hasSign);
  show("if-below", scores.isAbove !== true);
}

function drawLabels({ scores, label }) {
  const terms = byId("search").value.toLowerCase().replaceAll(".", "").split(/\s+/).filter(Boolean);
  const matches = (one) => terms.every((term) => labels[one].join(" ").toLowerCase().replaceAll(".", "").includes(term));
  const others = [...labels.keys()].sort((a, b) => scores.figures[b] - scores.figures[a]);
  const found = [...new Set([...scores.listed, ...others])].filter(matches);
  const shown = found.slice(0, (terms.length ? LABELS_PER_STEP : scores.listed.length) + chosen.moreLabels);
  byId("more-labels").setAttribute("aria-disabled", shown.length === found.length);
  fill("no-match", found.length ? "" : "The model has none of that name or code.");
  const choice = (one) => {
    const [name, code] = labels[one];
    return button(
      { id: `label-${one}`, "aria-pressed": one === label }, () => {
        byId("search").value = "";
        choose({ label: one, moreLabels: terms.length ? 0 : chosen.moreLabels });
      },
      html("span", {}, name, " ", html("small", {}, code.replace(/^[^/]*\//, ""))), html("b", {}, figure(scores.figures[one], scores)),
      html("span", { class: "bar", style: `width:${scores.figures[one]}%` }),
    );
  };
  fill("labels", shown.map(choice), terms.length || shown.includes(label) ? [] : [html("p", { class: "quiet" }, "Your choice:"), choice(label)]);
}

function drawScores(view) {
  const { moment, scores } = view, notices = [];
  show("scored", scores);
  show("no-score", !scores);
  fill("no-score", scores ? "" : [html("b", {}, "No score"), " ", moment.unscored[0].toUpperCase() + moment.unscored.slice(1).replace(/\.?$/, ".")]);
  if (!scores) return;
  (labels.length === 1 ? drawVerdict : drawLabels)(view);
  if (moment.keepsScore) notices.push(`The score is from ${stamp(scores.at)}. The chart has grown since.`);
  if (moment.isMistimed) notices.push("The model was not trained for a moment like this, so its figure may be wrong.");
  fill("timing", notices.join(" "));
  show("timing", notices.length > 0);
}

function reasonWords(reason, place) {
  const { fact, source, detail, start, stop } = reason;
  if (!fact) return [source && [html("b", {}, source), detail && ": "], detail];
  const when = fact.time === null ? "" : [" ", html("small", {}, recorded(fact.time))];
  const title = linkTo(fact, `reason-${place}`, isNote(fact) ? fact.name : source);
  if (!isNote(fact)) return [title, when, html("p", {}, detail)];
  if (start === undefined) return [title, when, html("p", {}, "The note as a whole")];
  return [title, when, html("p", {}, excerpt(fact, start, stop, noteText(fact, start, stop, reason.sign > 0 ? [[start, stop]] : [])))];
}

function drawReasons({ scores, label, explained, reasons }) {
  show("why", scores);
  if (!scores) return fill("reasons");
  const total = scores.figures[label], [name, code] = labels[label];
  fill("why-heading", labels.length === 1 ? `What moved the ${measure.toLowerCase()}` : `Reasons: ${name}`);
  fill("label-option", `--label ${/^[\w./-]+$/.test(code || name) ? code || name : JSON.stringify(code || name)}`);
  show("no-reasons", !explained);
  show("method", explained);
  if (!explained) return fill("reasons");

  const row = (kind, text, ...amount) => html("div", { class: `row ${kind}` }, html("div", {}, text), html("div", { class: "amount" }, amount));
  const signed = (sign, points) => (points ? `${sign < 0 ? "−" : "+"}${digits(points, scores)}` : html("small", {}, `slightly ${sign < 0 ? "down" : "up"}`));
  const largest = Math.max(1, ...reasons.map((reason) => reason.points));
  const rows = reasons.map((reason, place) => {
    const kind = `reason ${reason.sign > 0 ? "raises" : "lowers"}`, text = reasonWords(reason, place);
    if (explained.origin === null) return row(`${kind} without`, text, `Without it: ${figure(total - reason.sign * reason.points, scores)}`);
    return row(kind, text, signed(reason.sign, reason.points), html("span", { class: "bar", style: `width:${(100 * reason.points) / largest}%` }));
  });
  if (explained.origin === null) return fill("reasons", rows.length ? rows : html("p", {}, "Deleting any one thing leaves the figure as it is."));
  const rest = reasons.reduce((left, reason) => left - reason.sign * reason.points, total - explained.origin);
  fill(
    "reasons", row("origin", "The model's starting point", figure(explained.origin, scores)), rows,
    rest ? row("rest", "Everything else together", signed(rest, Math.abs(rest))) : [],
    row("total", measure, figure(total, scores)),
  );
}

function drawTimeline(view) {
  const { moment, label, lit } = view, timeline = byId("timeline"), width = timeline.clientWidth || 480;
  const dated = view.listed.filter((fact) => fact.at !== null && view.isRecent(fact));
  const past = moments.slice(0, chosen.moment + 1).map((one, place) => ({ ...one, place })).filter((one) => one.at >= (moment.since ?? -Infinity));
  const start = Math.min(dated[0]?.at ?? Infinity, past[0].at, moment.at - HOUR);
  const ownLanes = lanes.filter((lane) => dated.some((fact) => fact.lane === lane));
  const left = 74, right = width - 10, top = 8, floor = view.scores ? 66 : 0, laneHeight = 14, bottom = floor + 6 + ownLanes.length * laneHeight;
  const x = (at) => left + ((at - start) / (moment.at - start)) * (right - left);
  const rule = (y, more) => svg("line", { x1: left, x2: right, y1: y, y2: y, stroke: "#d5dbe1", ...more });
  const beside = (y, text) => svg("text", { x: left - 8, y: y + 4, "text-anchor": "end" }, text);
  const parts = [];

  if (view.scores) {
    const points = past.filter((one) => one.figures).map((one) => ({ at: one.at, value: one.figures[label] / 10 ** one.decimals }));
    const highest = Math.max(threshold ?? 0, ...points.map((point) => point.value));
    const ceiling = labels.length > 1 ? 100 : [1, 5, 20, 50, 100].find((limit) => highest <= limit);
    const y = (value) => floor - (value / ceiling) * (floor - top);
    parts.push(rule(y(0)), rule(y(ceiling)), beside(y(0) - 3, `0${unit}`), beside(y(ceiling), `${ceiling}${unit}`));
    if (threshold !== null) {
      parts.push(rule(y(threshold), { stroke: "#1d2730", "stroke-dasharray": "4 4" }), beside(Math.min(Math.max(y(threshold), top + 13), floor - 16), "threshold"));
    }
    // A figure holds until the next one, so the line steps.
    const path = points.map((point, place) => (place ? `H${x(point.at)}V` : `M${x(point.at)},`) + y(point.value)).join("");
    parts.push(svg("path", { d: path, fill: "none", stroke: "#0b5c8c", "stroke-width": 2 }));
    parts.push(points.map((point) => svg("circle", { cx: x(point.at), cy: y(point.value), r: point === points.at(-1) ? 4 : 2, fill: "#0b5c8c" })));
  }
  ownLanes.forEach((lane, place) => {
    const y = floor + 6 + (place + 0.5) * laneHeight;
    parts.push(rule(y), beside(y, lane));
    const byPixel = grouped(dated.filter((fact) => fact.lane === lane), (fact) => Math.round(x(fact.at)));
    const marks = [...byPixel].map(([cx, own]) => {
      const title = svg("title", {}, `${stamp(own[0].at)}\n${[...new Set(own.map((fact) => fact.name))].slice(0, 12).join("\n")}`);
      if (own.some((fact) => lit.has(fact.id))) return svg("path", { class: "lit", "data-lane": lane, d: `M${cx - 6},${y}l6,-6l6,6l-6,6z`, fill: "#a84300", stroke: "#fff" }, title);
      return svg("circle", { cx, cy: y, r: 3, stroke: "#4f5b66", fill: own.every((fact) => fact.isUnread) ? "#fff" : "#4f5b66" }, title);
    });
    parts.push(marks.sort((a, b) => a.matches(".lit") - b.matches(".lit")));
  });
  const when = moment.at - start < 30 * DAY ? stamp : day;
  parts.push(svg("text", { x: left, y: bottom + 13 }, when(start)), svg("text", { x: width, y: bottom + 13, "text-anchor": "end" }, when(moment.at)));
  filled(timeline, { height: bottom + 18, viewBox: `0 0 ${width} ${bottom + 18}` }, []);
  fill("timeline", parts);
  timeline.onclick = (click) => {
    const clicked = click.clientX - timeline.getBoundingClientRect().left;
    choose({ moment: (past.findLast((one) => x(one.at) <= clicked) ?? past[0]).place });
  };
}

function entryOf(own, view) {
  const [first] = own, isUnread = own.every((fact) => fact.isUnread);
  const times = first.time === null ? "no date" : recorded(first.time);
  const delay = first.time !== null && first.at - first.time >= HOUR ? `, on the chart from ${day(first.at) === day(first.time) ? clock(first.at) : stamp(first.at)}` : "";
  const heading = html("h3", {}, isNote(first) ? first.name : first.lane, " ", html("small", {}, times + delay), isUnread ? tag("not read") : "");
  let body;
  if (isNote(first)) {
    const passages = view.raising.filter((reason) => reason.fact === first && reason.start !== undefined).map((reason) => [reason.start, reason.stop]);
    body = html("p", { id: `fact-${first.id}`, class: isUnread ? "text unread" : "text" }, noteText(first, 0, lettersOf(first).length, passages));
  } else {
    const drivers = new Set(view.raising.map((reason) => reason.fact));
    body = html("p", {}, own.map((fact, place) => {
      const sign = fact.flags.find((flag) => flag.sign)?.sign, marks = [sign && "sign", fact.isUnread && "unread"].filter(Boolean);
      const tags = [sign && signTag(sign), fact.isUnread && !isUnread && "not read"].filter(Boolean);
      const words = html(drivers.has(fact) ? "mark" : "span", { id: `fact-${fact.id}`, class: marks.join(" ") }, inWords(fact));
      return [html("span", { class: "result" }, words, tags.length ? tag(tags.join(", ")) : "", place < own.length - 1 ? ";" : ""), " "];
    }));
  }
  return html("div", { class: "entry", tabindex: -1 }, heading, body);
}

function drawEntries(view) {
  const entries = [...grouped(view.listed, (fact) => (isNote(fact) ? fact.id : `${fact.at} ${fact.time} ${fact.lane}`)).values()].reverse();
  const folded = Math.max(0, entries.length - chosen.entries);
  const older = view.moment.earlier - view.listed.filter((fact) => !view.isRecent(fact)).length;
  fill("entries", entries.slice(0, chosen.entries).map((own) => entryOf(own, view)));
  fill("not-listed", [
    entries.length ? "" : "The chart shows nothing yet.",
    folded ? `Not shown yet: ${counted(folded, "earlier entry", "earlier entries")}.` : "",
    older > 0 ? `Not listed: ${counted(older, "record", "records")} from before this stay.` : "",
  ].join(" "));
  show("more-entries", folded > 0);
}

function choose(change) {
  const focused = document.activeElement;
  Object.assign(chosen, change);
  chosen.moment = Math.min(Math.max(chosen.moment, 0), moments.length - 1);
  const view = currentView(), { at, who, stay } = view.moment;
  fill("who", who);
  fill("when", "As the chart stood on ", html("b", {}, stamp(at)), stay && ` (${stay})`);
  // A disabled button would drop the focus.
  for (const id of ["first", "earlier"]) byId(id).setAttribute("aria-disabled", chosen.moment === 0);
  for (const id of ["later", "latest"]) byId(id).setAttribute("aria-disabled", chosen.moment === moments.length - 1);
  for (const draw of [drawRecord, drawScores, drawReasons, drawEntries, drawTimeline]) draw(view);
  if ("moment" in change) byId("scroller").scrollTop = 0;
  if (focused !== document.body && !focused.getClientRects().length) {
    const successor = byId(focused.id);
    (successor?.getClientRects().length ? successor : byId("scroller")).focus({ preventScroll: true });
  }
}

byId("first").onclick = () => choose({ moment: 0 });
byId("earlier").onclick = () => choose({ moment: chosen.moment - 1 });
byId("later").onclick = () => choose({ moment: chosen.moment + 1 });
byId("latest").onclick = () => choose({ moment: moments.length - 1 });
byId("controls").onkeydown = ({ key }) => byId({ Home: "first", ArrowLeft: "earlier", ArrowRight: "later", End: "latest" }[key])?.click();
byId("more-entries").onclick = () => choose({ entries: chosen.entries + ENTRIES_PER_STEP });
if (labels.length > 1) {
  byId("search").oninput = () => choose({ moreLabels: 0 });
  byId("search").onkeydown = ({ key }) => { if (key === "Enter") byId("labels").firstChild?.click(); };
  byId("more-labels").onclick = () => choose({ moreLabels: chosen.moreLabels + LABELS_PER_STEP });
}
addEventListener("resize", () => drawTimeline(currentView()));
addEventListener("beforeprint", () => choose({ entries: Infinity }));
choose({});
