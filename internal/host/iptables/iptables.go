// Package iptables is the one way to the machine's packet filter. It adds and
// removes the rules and chains that it is given, and never touches another.
package iptables

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"berth.io/berth/internal/base/command"
)

// Rule is a rule in one of the machine's own chains.
type Rule struct {
	Table, Chain string
	Spec         []string
	// First puts it before the chain's other rules, not after them.
	First bool
}

func (r Rule) run(ctx context.Context, verb string) error {
	_, err := command.Run(ctx, "iptables", slices.Concat([]string{"--wait", "--table", r.Table, verb, r.Chain}, r.Spec)...)
	return err
}

// Ensure adds each rule that is not there.
func Ensure(ctx context.Context, rules ...Rule) error {
	for _, rule := range rules {
		verb := "--append"
		if rule.First {
			verb = "--insert"
		}
		if rule.run(ctx, "--check") == nil {
			continue
		}
		if err := rule.run(ctx, verb); err != nil {
			return err
		}
	}
	return nil
}

// Remove deletes each rule that is there.
func Remove(ctx context.Context, rules ...Rule) (err error) {
	for _, rule := range rules {
		if rule.run(ctx, "--check") == nil {
			err = errors.Join(err, rule.run(ctx, "--delete"))
		}
	}
	return err
}

// EnsureChain makes a chain that is not there, and leaves the rules of one that is.
func EnsureChain(ctx context.Context, table, name string) error {
	chain := Rule{Table: table, Chain: name}
	if chain.run(ctx, "--list-rules") == nil {
		return nil
	}
	return chain.run(ctx, "--new-chain")
}

// SetChain makes a chain hold exactly these rules, in one step.
func SetChain(ctx context.Context, table, chain string, rules []string) error {
	commands := emptyChain(chain)
	for _, rule := range rules {
		commands = fmt.Appendf(commands, "-A %s %s\n", chain, rule)
	}
	return restore(ctx, table, commands)
}

// RemoveChain deletes a chain that nothing refers to, if it is there.
func RemoveChain(ctx context.Context, table, chain string) error {
	return restore(ctx, table, fmt.Appendf(emptyChain(chain), "-X %s\n", chain))
}

// emptyChain is the command that makes a chain, or empties it.
func emptyChain(chain string) []byte { return fmt.Appendf(nil, ":%s - [0:0]\n", chain) }

// restore carries out the commands in one step.
func restore(ctx context.Context, table string, commands []byte) error {
	_, err := command.Call{Input: fmt.Appendf(nil, "*%s\n%sCOMMIT\n", table, commands)}.Run(ctx, "iptables-restore", "--wait", "--noflush")
	return err
}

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
	return restore(ctx, table, commands)
}
