// Package recipes holds the code of docs/recipes.md, as examples that run on mem.
package recipes
