package config

import (
	"io"

	"github.com/spf13/pflag"
)

// Flags returns the daemon's flags, for its man page to be generated from.
func Flags() *pflag.FlagSet {
	c := defaults()
	return c.flags(io.Discard, DefaultFile)
}
