import js from "@eslint/js";
import globals from "globals";

const given = names => Object.fromEntries(names.split(" ").map(name => [name, "readonly"]));
const fromRows = "attribute childrenOf controlOf differs finderIn isBox isField kindOf parentOf placesIn stateOf within";

export default [
  js.configs.recommended,
  {languageOptions: {globals: globals.browser}},
  // melee joins its scripts inside one function, so each may use the top-level names of those before it.
  {files: ["src/**/*.js"], languageOptions: {sourceType: "script"}},
  {files: ["**/{rows,morph,notes,refresh}.js"], rules: {"no-unused-vars": ["error", {vars: "local"}]}},
  {files: ["**/{morph,live,refresh}.js"], languageOptions: {globals: given(fromRows)}},
  {files: ["**/live.js", "**/inspector.js"], languageOptions: {globals: given("show")}},
  {files: ["**/live.js"], languageOptions: {globals: given("reset")}},
  {files: ["**/{live,refresh,troubles}.js"], languageOptions: {globals: given("facts showNote styled")}},
  {files: ["**/troubles.js"], languageOptions: {globals: given("ask mayReload reload")}},
];
