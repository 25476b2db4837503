package compat_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"berth.io/berth/internal/cli"
)

func TestCommandsAndFlagsAreKept(t *testing.T) {
	t.Setenv("BERTH_ROOT", "")
	hold(t, "flags", surface{}.addCommand(cli.Commands()))
}

func (s surface) addCommand(cmd *cobra.Command) surface {
	command := cmd.CommandPath()
	s.add(command, "is a command")
	for _, alias := range cmd.Aliases {
		s.add(command, "answers to %s", alias)
	}
	for count := range 4 {
		if cmd.Args != nil && cmd.Args(cmd, slices.Repeat([]string{"a"}, count)) != nil {
			s.add(command, "must not get %d arguments", count)
		}
	}
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		name := command + " --" + flag.Name
		if words := strings.Split(flag.Value.Type(), "|"); len(words) > 1 {
			for _, word := range words {
				s.add(name, "takes %s", word)
				s.add(name, listed)
			}
		} else {
			s.add(name, "has the type %s", flag.Value.Type())
		}
		s.add(name, "defaults to %q", flag.DefValue)
		if flag.Shorthand != "" {
			s.add(name, "is -%s for short", flag.Shorthand)
		}
		if flag.Annotations[cobra.BashCompOneRequiredFlag] != nil {
			s.add(command, "must get --%s", flag.Name)
		}
		if cmd.PersistentFlags().Lookup(flag.Name) != nil {
			s.add(name, "is inherited")
		}
	})
	for _, below := range cmd.Commands() {
		s.addCommand(below)
	}
	return s
}

func TestABreakOfACommandIsCaught(t *testing.T) {
	for _, c := range []struct {
		change func(pods *cobra.Command)
		breaks string
	}{
		{func(c *cobra.Command) { c.Parent().RemoveCommand(c) }, "berth pods is gone"},
		{func(c *cobra.Command) { c.Flag("namespace").Name = "space" }, "berth pods --namespace is gone"},
		{func(c *cobra.Command) { c.Flag("namespace").Shorthand = "" }, "no longer is -n for short"},
		{func(c *cobra.Command) { c.Flag("namespace").DefValue = "default" }, `no longer defaults to ""`},
		{func(c *cobra.Command) { c.Flag("namespace").Value = c.Flag("output").Value }, "no longer has the type string"},
		{func(c *cobra.Command) { check(t, c.MarkFlagRequired("namespace")) }, "now must get --namespace"},
		{func(c *cobra.Command) { c.Args = cobra.NoArgs }, "now must not get 1 arguments"},
		{func(c *cobra.Command) { c.Flags().Bool("more", false, "") }, ""},
		{func(c *cobra.Command) { c.Flag("namespace").Usage = "other words" }, ""},
		{func(c *cobra.Command) { c.Parent().AddCommand(&cobra.Command{Use: "more", Args: cobra.NoArgs}) }, ""},
	} {
		root := cli.Commands()
		pods, _, err := root.Find([]string{"pods"})
		check(t, err)
		c.change(pods)
		wantBreak(t, "a change of berth pods", surface{}.addCommand(cli.Commands()), surface{}.addCommand(root), c.breaks)
	}
}
