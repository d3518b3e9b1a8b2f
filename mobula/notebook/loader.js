// Links the page's modules, whose texts are in FILES, by giving each a blob address.

const addresses = new Map();

function addressOf(name) {
  if (!addresses.has(name)) {
    const linked = FILES[name].replace(/ from "\.\/(.+?)";/g, (_, needed) => ` from "${addressOf(needed)}";`);
    addresses.set(name, URL.createObjectURL(new Blob([linked], { type: "text/javascript" })));
  }
  return addresses.get(name);
}

export default async () => {
  const { widget } = await import(addressOf("widget.js"));
  for (const address of addresses.values()) URL.revokeObjectURL(address);
  addresses.clear();
  return widget(["theme.css", "view.css", "charts.css", "widget.css"].map((name) => FILES[name]).join("\n"));
};
