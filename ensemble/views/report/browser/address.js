// Keeps what is open, searched, sorted and plotted in the page's address, so that a reload or a link brings it back.

function fromAddress(name) {
  return new URLSearchParams(location.hash.slice(1)).get(name);
}

/** A value that is null takes its name out. */
function keepInAddress(values) {
  const kept = new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");
  for (const [name, value] of Object.entries(values)) {
    if (value === null) kept.delete(name);
    else kept.set(name, value);
  }
  history.replaceState(null, "", `#${kept}`);
}
