import js from "@eslint/js";

// Undefined names are left to tsc, which knows the globals of Node and of browsers.
export default [{ ignores: ["target"] }, js.configs.recommended, { rules: { "no-undef": "off" } }];
