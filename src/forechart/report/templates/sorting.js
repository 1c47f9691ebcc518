// Turn the headings of each sortable table into buttons. A cell without a number goes last in either direction.
for (const table of document.querySelectorAll("table.sortable")) {
  const headings = [...table.tHead.querySelectorAll("th[scope=col]")];
  const body = table.tBodies[0];
  const rows = [...body.rows];
  headings.forEach((heading, column) => {
    const isText = heading.classList.contains("text");
    const text = (row) => row.cells[column].textContent;
    const number = (row) => parseFloat(text(row).replaceAll(",", "").replace("\u2212", "-").match(/-?[\d.]+/));
    const button = document.createElement("button");
    button.type = "button";
    // A browser does not repeat a button on each printed page.
    const printed = document.createElement("span");
    printed.className = "printed";
    button.textContent = printed.textContent = heading.textContent;
    heading.replaceChildren(button, printed);
    button.addEventListener("click", () => {
      const current = heading.getAttribute("aria-sort");
      const isAscending = current ? current === "descending" : isText;
      const sign = isAscending ? 1 : -1;
      const compare = isText
        ? (one, other) => sign * text(one).localeCompare(text(other))
        : (one, other) => isNaN(number(one)) - isNaN(number(other)) || sign * (number(one) - number(other)) || 0;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", isAscending ? "ascending" : "descending");
      body.append(...[...rows].sort(compare));
    });
  });
}
