package console

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
	"github.com/gpuhotplug/gpuhotplug/internal/version"
)

// RootCommand returns a program's top command, which has the flags --version and -o.
func (c *Console) RootCommand(program, short, long string) *cobra.Command {
	var showVersion bool
	root := &cobra.Command{
		Use: program, Short: short, Long: long, Args: noSuchCommand,
		RunE: func(cmd *cobra.Command, _ []string) error {
			switch {
			case showVersion:
				c.printVersion(cmd)
				return nil
			case c.IsStructured():
				return errors.New("name a command")
			}
			return cmd.Help()
		},
		SilenceErrors:              true,
		SilenceUsage:               true,
		SuggestionsMinimumDistance: 2,
	}
	root.Flags().BoolVar(&showVersion, "version", false, "without a command, print the version of "+program)
	root.PersistentFlags().StringVarP(&c.Output, "output", "o", Table, "output `format`: table, wide, json or yaml")
	return root
}

// VersionCommand does what --version does.
func (c *Console) VersionCommand(short string) *cobra.Command {
	return &cobra.Command{Use: "version", Short: short, Args: AtMost(0), Run: func(cmd *cobra.Command, _ []string) { c.printVersion(cmd) }}
}

func (c *Console) printVersion(cmd *cobra.Command) {
	c.Print(map[string]string{"version": version.String()}, render.Table{{cmd.Root().Name() + " " + version.String()}})
}
