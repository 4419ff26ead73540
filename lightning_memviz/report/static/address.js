// Keeps the view in the page's address, so that it can be reloaded and shared.
function saveView({ isNewEntry = false } = {}) {
  if (!current) return;
  const { rank, device, trace } = current, { show, group, moment, path } = treeState;
  const state = new URLSearchParams({ rank, device, trace, show, group, moment });
  for (const title of path) state.append("in", title);
  if (byId("search").value) state.set("search", byId("search").value);
  if (byId("repeat").checked) state.set("repeat", 1);
  try {
    // Within another page, the Back button is that page's.
    history[isNewEntry && parent === window ? "pushState" : "replaceState"](null, "", `#${state}`);
  } catch {
    // A notebook's frame has no address.
  }
}

// What the address does not name, or this page does not have, is as at first.
function restoreView() {
  const state = new URLSearchParams(location.hash.slice(1));
  current = viewOf(Object.fromEntries(state)) ?? DATA.views[DATA.worst];
  for (const key of ["show", "group", "moment"]) {
    const values = [...byId(key).children].map((each) => each.value);
    treeState[key] = values.includes(state.get(key)) ? state.get(key) : values[0];
  }
  treeState.path = state.getAll("in");
  byId("search").value = state.get("search") ?? "";
  byId("repeat").checked = state.has("repeat");
}

function viewOf({ rank, device, trace }) {
  return DATA.views.find((view) => String(view.rank) === rank && view.device === device && String(view.trace) === trace);
}
