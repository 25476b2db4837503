package compat_test

import (
	"cmp"
	"encoding"
	"encoding/json"
	"go/types"
	"reflect"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/version"
	"berth.io/berth/internal/cli"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/explain"
	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/node/doctor"
	"berth.io/berth/internal/storage/repository"
	"berth.io/berth/internal/testbed/berthnode"
)

type list[T any] struct {
	Items []T `json:"items"`
}

// outputs holds what each command prints with -o json. printsItsType holds those of one machine to it.
func outputs() map[string]reflect.Type {
	return map[string]reflect.Type{
		"backup list":     reflect.TypeFor[list[repository.Backup]](),
		"check":           reflect.TypeFor[cli.Checkup](),
		"disks":           reflect.TypeFor[list[model.Disk]](),
		"disks --cluster": reflect.TypeFor[list[inspect.Disk]](),
		"doctor":          reflect.TypeFor[list[doctor.Check]](),
		"jobs":            reflect.TypeFor[list[model.Job]](),
		"pods":            reflect.TypeFor[list[corev1.Pod]](),
		"run":             reflect.TypeFor[list[json.RawMessage]](),
		"version":         reflect.TypeFor[version.Build](),
		"volumes":         reflect.TypeFor[list[model.Volume]](),
		"who":             reflect.TypeFor[list[usage.Holding]](),
		"who --cluster":   reflect.TypeFor[list[inspect.Holding]](),
		"why":             reflect.TypeFor[explain.Report](),
	}
}

func TestJSONOutputIsKept(t *testing.T) {
	var known func(*cobra.Command)
	known = func(cmd *cobra.Command) {
		if name := strings.TrimPrefix(cmd.CommandPath(), "berth "); cmd.Flag("output") != nil && outputs()[name] == nil {
			t.Errorf("outputs lacks berth %s", name)
		}
		for _, below := range cmd.Commands() {
			known(below)
		}
	}
	known(cli.Commands())

	_, packages := compiled(t)
	s := surface{}
	for command, typ := range outputs() {
		s.addJSON(packages, "berth "+command+":", typ)
	}
	hold(t, "json", s)
}

// printsItsType checks that a command prints exactly the fields of its entry in outputs.
func printsItsType(t *testing.T, b *berthnode.Berth, args ...string) {
	t.Helper()
	printed, value := b.Must(append(args, "-o", "json")...), reflect.New(outputs()[args[0]]).Interface()
	check(t, json.Unmarshal([]byte(printed), value))
	if again := string(must(json.MarshalIndent(value, "", "  "))) + "\n"; again != printed {
		t.Errorf("berth %q printed\n%s\nwhich as a %T is\n%s", args, printed, value, again)
	}
}

func (s surface) addJSON(packages types.Importer, path string, typ reflect.Type) {
	for typ.Kind() == reflect.Pointer {
		typ = typ.Elem()
	}
	pointer := reflect.PointerTo(typ)
	switch kind := typ.Kind(); {
	case pointer.Implements(reflect.TypeFor[json.Marshaler]()) || pointer.Implements(reflect.TypeFor[encoding.TextMarshaler]()) ||
		kind == reflect.Struct && strings.HasPrefix(typ.PkgPath(), "k8s.io/"):
		s.add(path, "is a %s", typ)
	case kind == reflect.Struct:
		s.add(path, "is an object")
		s.addFields(packages, path, typ)
	case kind == reflect.Slice:
		s.add(path, "is a list")
		s.addJSON(packages, path+"[]", typ.Elem())
	case kind == reflect.Map:
		s.add(path, "is an object")
		s.addJSON(packages, path+".*", typ.Elem())
	default:
		s.add(path, "is of the kind %s", strings.TrimRight(strings.TrimPrefix(kind.String(), "u"), "0123456789"))
		s.addWords(packages, path, typ)
	}
}

func (s surface) addFields(packages types.Importer, path string, typ reflect.Type) {
	for field := range typ.Fields() {
		name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		switch {
		case field.Anonymous && name == "":
			s.addJSON(packages, path, field.Type)
		case field.IsExported() && name != "-":
			name = path + "." + cmp.Or(name, field.Name)
			if s.addJSON(packages, name, field.Type); !strings.Contains(options, "omit") {
				s.add(name, "is always there")
			}
		}
	}
}

// addWords records the constants of a type of berth's, such as a disk's states.
func (s surface) addWords(packages types.Importer, path string, typ reflect.Type) {
	// The purposes of berth doctor are prose.
	if !strings.HasPrefix(typ.PkgPath(), module) || typ == reflect.TypeFor[doctor.Purpose]() {
		return
	}
	scope := must(packages.Import(typ.PkgPath())).Scope()
	for _, name := range scope.Names() {
		if word, ok := scope.Lookup(name).(*types.Const); ok && word.Exported() && word.Type().String() == typ.PkgPath()+"."+typ.Name() {
			s.add(path, "can be %s", word.Val().ExactString())
		}
	}
}

func TestABreakOfJSONOutputIsCaught(t *testing.T) {
	_, packages := compiled(t)
	describe := func(typ reflect.Type) surface {
		s := surface{}
		s.addJSON(packages, "", typ)
		return s
	}
	field := func(name string, typ reflect.Type, tag string) reflect.StructField {
		return reflect.StructField{Name: name, Type: typ, Tag: reflect.StructTag(`json:"` + tag + `"`)}
	}
	number, text := reflect.TypeFor[int](), reflect.TypeFor[string]()
	size, state := field("Size", number, "size"), field("State", reflect.TypeFor[model.DiskState](), "state")
	for _, c := range []struct {
		fields []reflect.StructField
		breaks string
	}{
		{[]reflect.StructField{state, field("Size", number, "bytes")}, ".size is gone"},
		{[]reflect.StructField{state, field("Size", text, "size")}, ".size no longer is of the kind int"},
		{[]reflect.StructField{state, field("Size", number, "size,omitempty")}, ".size no longer is always there"},
		{[]reflect.StructField{size, field("State", reflect.TypeFor[model.VolumeState](), "state")}, `.state no longer can be "Free"`},
		{[]reflect.StructField{state, field("Bytes", reflect.TypeFor[int64](), "size"), field("More", text, "more")}, ""},
	} {
		after := reflect.StructOf(c.fields)
		wantBreak(t, after.String(), describe(reflect.StructOf([]reflect.StructField{size, state})), describe(after), c.breaks)
	}
}
