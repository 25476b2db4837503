package compat_test

import (
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"slices"
	"strings"
	"testing"

	"berth.io/berth/internal/testbed"
)

const module = "berth.io/berth/"

// compiled returns the module's public packages, and a way to load any that they or berth import.
func compiled(t *testing.T) (public []string, _ types.Importer) {
	t.Helper()
	list := func(args ...string) string {
		return testbed.Command(t, "go", append([]string{"-C", testbed.Checkout(), "list"}, args...)...)
	}
	for path := range strings.FieldsSeq(list("-e", "-find", "-f", `{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}`, "./...")) {
		if !strings.Contains(path+"/", "/internal/") && !strings.HasPrefix(path, module+"test/") {
			public = append(public, path)
		}
	}
	exports := map[string]string{}
	for line := range strings.Lines(list(append([]string{"-deps", "-export", "-f", "{{.ImportPath}} {{.Export}}", "./internal/cli"}, public...)...)) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		exports[path] = file
	}
	return public, importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
}

func TestTheGoAPIIsKept(t *testing.T) {
	public, packages := compiled(t)
	s := surface{}
	for _, path := range public {
		s.addPackage(must(packages.Import(path)))
	}
	for line := range strings.Lines(s.String()) {
		if strings.Contains(line, "/internal/") {
			t.Errorf("a public name has an internal type: %s", line)
		}
	}
	hold(t, "go", s)
}

func (s surface) addPackage(pkg *types.Package) {
	for _, name := range pkg.Scope().Names() {
		object, name := pkg.Scope().Lookup(name), strings.TrimPrefix(pkg.Path(), module)+"."+name
		if !object.Exported() {
			continue
		}
		switch object := object.(type) {
		case *types.Const:
			s.add(name, "is const %s = %s", spell(pkg, object.Type()), object.Val().ExactString())
		case *types.Var:
			s.add(name, "is var %s", spell(pkg, object.Type()))
		case *types.Func:
			s.add(name, "is %s", spell(pkg, object.Type()))
		case *types.TypeName:
			s.addType(pkg, name, object.Type())
		}
	}
}

func (s surface) addType(pkg *types.Package, name string, typ types.Type) {
	switch under := typ.Underlying().(type) {
	case *types.Struct:
		s.add(name, "is a struct")
		for field := range under.Fields() {
			if field.Exported() {
				s.add(name+"."+field.Name(), "is a field of %s", spell(pkg, field.Type()))
			}
		}
	case *types.Interface:
		s.add(name, "is an interface")
		for method := range under.Methods() {
			s.add(name, "must have %s", method.Name())
		}
	default:
		s.add(name, "is %s", spell(pkg, under))
	}
	for receiver, of := range map[string]types.Type{"value": typ, "pointer": types.NewPointer(typ)} {
		for method := range types.NewMethodSet(of).Methods() {
			// What another module's embedded type brings is that module's to keep.
			if m := method.Obj(); m.Exported() && (m.Pkg() == pkg || types.IsInterface(typ)) {
				s.add(name+"."+m.Name(), "is a %s's %s", receiver, spell(pkg, m.Type()))
			}
		}
	}
}

// spell writes a type without the names of its parameters, which may change.
func spell(pkg *types.Package, typ types.Type) string {
	if signature, ok := typ.(*types.Signature); ok && signature.TypeParams().Len() == 0 {
		unnamed := func(tuple *types.Tuple) *types.Tuple {
			vars := slices.Collect(tuple.Variables())
			for i, v := range vars {
				vars[i] = types.NewParam(token.NoPos, pkg, "", v.Type())
			}
			return types.NewTuple(vars...)
		}
		typ = types.NewSignatureType(nil, nil, nil, unnamed(signature.Params()), unnamed(signature.Results()), signature.Variadic())
	}
	return types.TypeString(typ, types.RelativeTo(pkg))
}

func TestABreakOfTheGoAPIIsCaught(t *testing.T) {
	const source = `package p
		const Name = "a"
		type Options struct { Dir string; count int }
		func (o Options) Check() error { return nil }
		type Cluster interface { Get(name string) error }
		func Run(o Options) {}`
	judge(t, source, func(source string) surface {
		files, s := token.NewFileSet(), surface{}
		s.addPackage(must(new(types.Config).Check("p", files, []*ast.File{must(parser.ParseFile(files, "p.go", source, 0))}, nil)))
		return s
	}, []edit{
		{"func Run", "func run", "p.Run is gone"},
		{"Run(o Options)", "Run(o Options, more ...int)", "p.Run no longer is func(Options)"},
		{`"a"`, `"b"`, "p.Name no longer is const"},
		{"Dir string", "Dir []byte", "p.Options.Dir no longer"},
		{"(o Options) Check", "(o *Options) Check", "p.Options.Check no longer is a value's"},
		{"error }", "error; Put() }", "p.Cluster now must have Put"},
		{"Get(name string) error", "", "p.Cluster.Get is gone"},
		{"Run(o Options)", "Run(options Options)", ""},
		{"count int", "Count int64", ""},
		{"func Run", "type Other interface{ Do() }; func (Options) More() {}; func Run", ""},
	})
}
