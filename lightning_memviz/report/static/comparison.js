// The two charts of the comparison page.
start(() => {
  for (const cell of document.querySelectorAll("[data-size]")) {
    const bytes = +cell.dataset.size;
    cell.textContent = ("signed" in cell.dataset && bytes > 0 ? "+" : "") + size(bytes);
  }
  const grid = { left: 8, right: 30, top: 6, bottom: 6, containLabel: true };
  const runs = ["before", "after"];
  draw("peaks", {
    grid,
    xAxis: bytesAxis(0, Math.max(...DATA.peaks.map(sum))),
    yAxis: axis({ data: runs, inverse: true }),
    tooltip: { formatter: ([{ dataIndex: i }]) => tip(runs[i], size(sum(DATA.peaks[i])), categoryRows(DATA.peaks[i])) },
    series: DATA.charts.peaks.series.map((template, i) => ({ ...template, data: DATA.peaks.map((peak) => peak[i]) })),
  });

  if (!byId("changes")) return;
  const deltas = DATA.changes.map((change) => change[2]);
  const labels = DATA.changes.map(([layer, category]) => `${layer} · ${LEGEND[category].name}`);
  // ECharts' own guess at the labels' room cuts off their beginnings.
  const longest = Math.max(...labels.map((label) => textWidth(label, 12)));
  const width = Math.min(longest + 16, 420, byId("changes").clientWidth * 0.5);
  byId("changes").style.height = `${40 + 26 * labels.length}px`;
  draw("changes", {
    grid: { ...grid, left: width + 10, bottom: 26, containLabel: false },
    xAxis: bytesAxis(Math.min(0, ...deltas), Math.max(0, ...deltas)),
    yAxis: axis({ data: labels, inverse: true, axisLine: { onZero: false }, axisLabel: { width, overflow: "truncate", interval: 0 } }),
    tooltip: { formatter: ([{ dataIndex: i }]) => tip(DATA.changes[i][0], "", [[DATA.changes[i][1], LEGEND[DATA.changes[i][1]].name, deltas[i]]]) },
    series: { label: { show: false }, data: DATA.changes.map(([, category, value]) => ({ value, itemStyle: { color: LEGEND[category].colour } })) },
  });
});
