package iptables

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"berth.io/berth/internal/base/command"
)

// RemoveCommented deletes in one step the rules that contain one of the texts, as iptables lists
// them, and those of the chains that they jump to whose names begin with prefix.
func RemoveCommented(ctx context.Context, table, prefix string, texts []string) error {
	listing, err := command.Run(ctx, "iptables", "--wait", "--table", table, "--list-rules")
	if err != nil {
		return err
	}
	var commands []byte
	var chains []string
	for line := range strings.Lines(string(listing)) {
		rule, isRule := strings.CutPrefix(strings.TrimSpace(line), "-A ")
		if !isRule || !slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(rule, text) }) {
			continue
		}
		commands = fmt.Appendf(commands, "-D %s\n", rule)
		if _, target, _ := strings.Cut(rule, " -j "); strings.HasPrefix(target, prefix) && !slices.Contains(chains, target) {
			chains = append(chains, target)
		}
	}
	if len(commands) == 0 {
		return nil
	}
	for _, chain := range chains {
		commands = fmt.Appendf(commands, "-F %s\n-X %[1]s\n", chain)
	}
	_, err = command.Call{Input: fmt.Appendf(nil, "*%s\n%sCOMMIT\n", table, commands)}.Run(ctx, "iptables-restore", "--wait", "--noflush")
	return err
}
