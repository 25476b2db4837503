// Package iptables is the one way to the machine's packet filter. It adds and
// removes the rules and chains that it is given, and never touches another.
package iptables

import (
	"context"
	"errors"
	"fmt"
	"slices"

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

// SetChain makes a chain hold exactly these rules, in one step.
func SetChain(ctx context.Context, table, chain string, rules []string) error {
	var commands []byte
	for _, rule := range rules {
		commands = fmt.Appendf(commands, "-A %s %s\n", chain, rule)
	}
	return restore(ctx, table, chain, commands)
}

// RemoveChain deletes a chain that nothing refers to, if it is there.
func RemoveChain(ctx context.Context, table, chain string) error {
	return restore(ctx, table, chain, []byte("-X "+chain+"\n"))
}

// restore makes or empties the chain, and then carries out the commands.
func restore(ctx context.Context, table, chain string, commands []byte) error {
	_, err := command.Call{Input: fmt.Appendf(nil, "*%s\n:%s - [0:0]\n%sCOMMIT\n", table, chain, commands)}.Run(ctx, "iptables-restore", "--wait", "--noflush")
	return err
}
