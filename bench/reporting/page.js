function sortByColumn(headerCell) {
  const body = headerCell.closest("table").tBodies[0];
  const sign = headerCell.ariaSort === "ascending" ? -1 : 1;
  for (const sibling of headerCell.parentNode.children) sibling.ariaSort = null;
  headerCell.ariaSort = sign > 0 ? "ascending" : "descending";
  const compareRows = (rowA, rowB) => {
    const [cellA, cellB] = [rowA, rowB].map((row) => row.cells[headerCell.cellIndex]);
    const [valueA, valueB] = [cellA, cellB].map((cell) => cell.dataset.value);
    if (valueA && valueB) return sign * (valueA - valueB);
    if (valueA || valueB) return valueA ? -1 : 1; // Cells without a value sort last in both directions.
    return sign * cellA.textContent.localeCompare(cellB.textContent, undefined, { numeric: true });
  };
  body.append(...[...body.rows].sort(compareRows));
}

async function copyCode(button) {
  const code = button.parentNode.querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code); // The Clipboard API is unavailable over insecure HTTP.
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => sortByColumn(button.parentNode));
}
for (const button of document.querySelectorAll(".copy")) {
  button.addEventListener("click", () => copyCode(button));
}
addEventListener("beforeprint", () => {
  for (const details of document.querySelectorAll("details")) details.open = true;
});
