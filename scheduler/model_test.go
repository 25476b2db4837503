package scheduler

import (
	"flag"
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"pgregory.net/rapid"

	"berth.io/berth/api/v1alpha1"
)

const nodeGi = 10

// stage is how far a claim has come in the model.
type stage int

const (
	pending  stage = iota
	reserved       // in the book alone
	written        // the claim names its node
	asked          // it has a Volume
	made           // the agent's ledger has it
	boundUp
)

type life struct {
	claim *corev1.PersistentVolumeClaim
	gi    int64
	stage stage
	node  string
	needs Needs
}

// simulation is a cluster whose watches, one for each kind, lag independently.
type simulation struct {
	cluster
	nodes   []string
	lives   []*life
	watches [3][]runtime.Object
	// latest is what a list of each watch would return.
	latest [3]map[string]runtime.Object
}

const (
	claimWatch = iota
	volumeWatch
	storageWatch
)

func (m *simulation) emit(watch int, name string, object runtime.Object) {
	m.watches[watch], m.latest[watch][name] = append(m.watches[watch], object), object
}

func (m *simulation) pick(t *rapid.T, at stage) *life {
	lives := slices.DeleteFunc(slices.Clone(m.lives), func(l *life) bool { return l.stage != at })
	if len(lives) == 0 {
		return nil
	}
	return lives[rapid.IntRange(0, len(lives)-1).Draw(t, "claim")]
}

// used is what the claims of at least that stage take on a node.
func (m *simulation) used(node string, from stage) (gi int64, volumes []string) {
	for _, l := range m.lives {
		if l.node == node && l.stage >= from {
			gi, volumes = gi+l.gi, append(volumes, "pvc-"+l.claim.Name)
		}
	}
	return gi, volumes
}

func (m *simulation) publish(node string) {
	gi, volumes := m.used(node, made)
	m.emit(storageWatch, node, storageOf(node, volumes, filePool("fast", nodeGi-gi)))
}

// restart shows a new book the cluster, in any order.
func (m *simulation) restart(t *rapid.T) {
	book := NewBook()
	m.cluster, m.watches = cluster{book, NewScheduler(book), t}, [3][]runtime.Object{}
	objects := []runtime.Object{classOf("fast")}
	for _, node := range m.nodes {
		objects = append(objects, nodeOf(node), m.latest[storageWatch][node])
	}
	for _, l := range m.lives {
		if l.stage == reserved {
			l.stage = pending
		}
		objects = append(objects, m.latest[claimWatch][l.claim.Name], m.latest[volumeWatch][l.claim.Name])
	}
	for _, object := range rapid.Permutation(objects).Draw(t, "order") {
		book.Observe(object)
	}
}

func (m *simulation) schedule(t *rapid.T) {
	l := m.pick(t, pending)
	if l == nil {
		l = &life{gi: rapid.Int64Range(1, 4).Draw(t, "Gi")}
		l.claim = claimOf(fmt.Sprint(len(m.lives)), "fast", l.gi)
		m.lives, m.latest[claimWatch][l.claim.Name] = append(m.lives, l), l.claim
	}
	l.needs, l.node = m.pod(l.claim.Name, l.claim), rapid.SampledFrom(m.nodes).Draw(t, "node")
	used, _ := m.used(l.node, reserved)
	filtered, err := m.Filter(l.needs, nodeOf(l.node)), m.Reserve(l.needs, l.node)
	if fits := used+l.gi <= nodeGi; fits != (err == nil) || fits != (filtered == nil) {
		t.Fatalf("%dGi beside %dGi: Filter %v, Reserve %v", l.gi, used, filtered, err)
	}
	if err == nil {
		l.stage = reserved
	}
}

func (m *simulation) advance(t *rapid.T) {
	for range 4 {
		l := m.pick(t, stage(rapid.IntRange(int(reserved), int(made)).Draw(t, "stage")))
		if l == nil {
			continue
		}
		volume := volumeOf(l.claim, l.node)
		switch l.stage++; l.stage {
		case written:
			m.emit(claimWatch, l.claim.Name, selected(l.claim, l.node))
		case asked:
			m.emit(volumeWatch, l.claim.Name, volume)
		case made:
			volume.Status.Phase = v1alpha1.VolumeReady
			m.emit(volumeWatch, l.claim.Name, volume)
		case boundUp:
			m.emit(claimWatch, l.claim.Name, bound(selected(l.claim, l.node)))
		}
	}
}

func (m *simulation) deliver(t *rapid.T) {
	watch := &m.watches[rapid.IntRange(0, 2).Draw(t, "watch")]
	for range rapid.IntRange(0, len(*watch)).Draw(t, "events") {
		m.Observe((*watch)[0])
		*watch = (*watch)[1:]
		m.check(t)
	}
}

func (m *simulation) check(*rapid.T) {
	for _, node := range m.nodes {
		used, _ := m.used(node, reserved)
		m.hasFree(node, nodeGi-used)
	}
}

// drain deletes everything, after which the book must hold nothing.
func (m *simulation) drain(t *rapid.T) {
	for _, l := range m.lives {
		m.Forget(l.claim)
		m.Forget(volumeOf(l.claim, l.node))
	}
	for _, node := range m.nodes {
		m.Observe(storageOf(node, nil, filePool("fast", nodeGi)))
		m.hasFree(node, nodeGi)
		m.Forget(nodeOf(node))
		m.Forget(storageOf(node, nil))
	}
	if left := len(*m.Book.nodes.Load()) + len(m.sites) + len(m.claims) + len(m.volumes); left > 0 {
		t.Fatalf("the book of an empty cluster has %d entries", left)
	}
}

func TestTheBookHasNoGapAndNoDoubleCountHoweverWatchesLag(t *testing.T) {
	if seed := flag.Lookup("rapid.seed"); seed.Value.String() == "0" {
		_ = seed.Value.Set("1")
	}
	rapid.Check(t, func(t *rapid.T) {
		m := &simulation{nodes: []string{"a", "b"}, latest: [3]map[string]runtime.Object{{}, {}, {}}}
		for _, node := range m.nodes {
			m.publish(node)
		}
		m.restart(t)
		t.Repeat(map[string]func(*rapid.T){
			"": m.check, "schedule": m.schedule, "advance": m.advance, "deliver": m.deliver, "restart": m.restart,
			"publish": func(t *rapid.T) { m.publish(rapid.SampledFrom(m.nodes).Draw(t, "node")) },
			"unreserve": func(t *rapid.T) {
				if l := m.pick(t, reserved); l != nil {
					m.Unreserve(l.needs, l.node)
					l.stage = pending
				}
			},
		})
		m.drain(t)
	})
}
