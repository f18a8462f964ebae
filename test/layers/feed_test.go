package layers_test

// The feed sits just above backup, whose download and file formats it uses.
func init() {
	above := row("backup") - 1
	layers[above] = append(layers[above], "feed")
}
