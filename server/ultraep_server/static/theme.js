import { byId, element, setText } from "./dom.js";

const THEME_ITEM = "ultraep-theme";
const COLOURS = ["card", "border", "grid", "text", "muted", "before", "layout", "after", "home", "even"];
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

/** The style sheet's colours in the current theme, for the charts. */
export const colours = {};

/** Follows the system's theme until the reader picks one. */
export function startTheme(onChange) {
  const apply = () => {
    const theme = localStorage.getItem(THEME_ITEM) ?? (systemIsDark.matches ? "dark" : "light");
    document.documentElement.dataset.theme = theme;
    setText({ theme: theme === "dark" ? "Light" : "Dark" });
    byId("theme").ariaLabel = `${byId("theme").textContent} theme`;
    const probe = document.body.appendChild(element("i"));
    for (const name of COLOURS) {
      probe.style.color = `var(--${name})`;
      colours[name] = getComputedStyle(probe).color;
    }
    probe.remove();
    onChange();
  };
  systemIsDark.addEventListener("change", apply);
  byId("theme").addEventListener("click", () => {
    localStorage.setItem(THEME_ITEM, document.documentElement.dataset.theme === "dark" ? "light" : "dark");
    apply();
  });
  apply();
}
