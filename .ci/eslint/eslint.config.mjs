import js from "@eslint/js";
import globals from "globals";

const given = names => Object.fromEntries(names.split(" ").map(name => [name, "readonly"]));

export default [
  js.configs.recommended,
  {languageOptions: {globals: globals.browser}},
  // melee joins its scripts inside one function, so each may use the top-level names of those before it.
  {files: ["src/**/*.js"], languageOptions: {sourceType: "script"}},
  {files: ["**/rows.js", "**/morph.js"], rules: {"no-unused-vars": ["error", {vars: "local"}]}},
  {files: ["**/morph.js"], languageOptions: {globals: given("attribute childrenOf isEdited reset tie")}},
  {files: ["**/live.js", "**/inspector.js"], languageOptions: {globals: given("show")}},
  {files: ["**/refresh.js"], languageOptions: {globals: given("facts")}},
];
