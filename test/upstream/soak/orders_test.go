package soak_test

import (
	"errors"
	"fmt"
)

// fill orders the seat's next pod.
func (s *soak) fill(seat *seat) {
	seat.pods++
	s.order(seat)
}

// order orders the seat's present pod, and its claim.
func (s *soak) order(seat *seat) {
	manifests := seat.manifests(s.scheduler, string(s.journal), s.dir)
	seat.orders = append(seat.orders, func() error { return s.apply(manifests) })
}

// vacate orders the deletion of the seat's pod, and perhaps of its claim.
func (s *soak) vacate(seat *seat, withClaim, force bool) {
	pod, claim := seat.podName(), seat.claimName()
	seat.orders = append(seat.orders, func() error { return s.deletePod(pod, force) })
	if withClaim && seat.class != "" {
		seat.claims++
		seat.orders = append(seat.orders, func() error { return s.deleteClaim(claim) })
	}
}

func (s *soak) replace(seat *seat, withClaim, force bool) {
	s.vacate(seat, withClaim, force)
	s.fill(seat)
}

// progress is how far a batch of orders got.
type progress struct {
	done int
	err  error
}

// giveOrders starts on each seat's orders, beside the faults, unless it is at them already.
func (s *soak) giveOrders() {
	for _, seat := range s.seats {
		if seat.batch != nil || len(seat.orders) == 0 {
			continue
		}
		orders, batch := seat.orders, make(chan progress, 1)
		seat.batch = batch
		s.batches.Go(func() {
			var p progress
			for ; p.done < len(orders); p.done++ {
				if p.err = orders[p.done](); p.err != nil {
					break
				}
			}
			batch <- p
		})
	}
}

// collectOrders strikes off those that were carried out, and fails if any is left.
func (s *soak) collectOrders() (err error) {
	for _, seat := range s.seats {
		select {
		case p := <-seat.batch:
			seat.batch, seat.orders, seat.refusal = nil, seat.orders[p.done:], p.err
		default:
		}
		if len(seat.orders) > 0 {
			err = errors.Join(err, fmt.Errorf("%s has orders left", seat.name), seat.refusal)
		}
	}
	return err
}
